package autoscale

import (
	"slices"
	"strconv"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/extender/internal/ledger"
)

const (
	// refusalMark ends each reason that the extender gives the scheduler. It so reaches the pod's
	// PodScheduled condition, from which any replica can tell that only cards were lacking on some node.
	refusalMark = " [gpuslice]"
	// repelLabel is on one share pod of a node. Stand-ins have anti-affinity to it.
	repelLabel = "gpuslice.dev/repels-stand-ins"
	// failuresAnnotation counts a pod's failures, so that the count outlives an extender.
	failuresAnnotation = "gpuslice.dev/failed-scale-ups"
)

// MarkRefusals adds the mark to each node's reason.
func MarkRefusals(reasons map[string]string) {
	for node := range reasons {
		reasons[node] += refusalMark
	}
}

// NewPod is ledger.NewPod, with what autoscaling needs of a share pod.
func NewPod(pod *corev1.Pod) *ledger.Pod {
	p := ledger.NewPod(pod)
	limits, err := share.LimitsOf(pod.Annotations)
	if limits == nil || err != nil {
		return p
	}
	failures, _ := strconv.Atoi(pod.Annotations[failuresAnnotation])
	p.Scaling = &ledger.PodScaling{
		RepelsStandIns: metav1.HasLabel(pod.ObjectMeta, repelLabel),
		ScaleUp:        conditionOf(pod, share.ConditionScaleUp),
		Failures:       max(failures, 0),
	}
	for _, container := range limits.Containers {
		p.Scaling.Cards = max(p.Scaling.Cards, container.Cards)
	}
	if c := conditionOf(pod, corev1.PodScheduled); c != nil && c.Reason == corev1.PodReasonUnschedulable {
		p.Scaling.Refused, p.Scaling.WaitingSince = strings.Contains(c.Message, refusalMark), c.LastTransitionTime.Time
	}
	if owner := metav1.GetControllerOfNoCopy(pod); p.Bound() && (owner == nil || owner.Kind != "DaemonSet") {
		unbound := corev1.Pod{ObjectMeta: pod.ObjectMeta, Spec: pod.Spec}
		unbound.Spec.NodeName = ""
		p.Scaling.Replacement = ledger.NewPod(&unbound)
	}
	return p
}

func conditionOf(pod *corev1.Pod, kind corev1.PodConditionType) *corev1.PodCondition {
	if i := slices.IndexFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool { return c.Type == kind }); i >= 0 {
		return new(pod.Status.Conditions[i])
	}
	return nil
}

// RepelPatch returns the write that has a bound pod keep stand-ins off its node.
func RepelPatch(pod *ledger.Pod) *PodPatch {
	patch := newPodPatch(pod.Version.String())
	patch.Metadata.Labels[repelLabel] = new("true")
	return patch
}

// CleanPod returns the write that removes all traces of autoscaling from a pod, or nil if it has none.
func CleanPod(pod *corev1.Pod, now time.Time) *PodPatch {
	patch := newPodPatch("")
	if metav1.HasLabel(pod.ObjectMeta, repelLabel) {
		patch.Metadata.Labels[repelLabel] = nil
	}
	if metav1.HasAnnotation(pod.ObjectMeta, failuresAnnotation) {
		patch.Metadata.Annotations[failuresAnnotation] = nil
	}
	if conditionOf(pod, share.ConditionScaleUp) != nil {
		patch.removeCondition(share.ConditionScaleUp)
	}
	if c := conditionOf(pod, corev1.PodScheduled); c != nil && c.Reason == reasonWithheld {
		patch.Metadata.ResourceVersion = pod.ResourceVersion
		patch.release(now)
	}
	return patch.orNil()
}
