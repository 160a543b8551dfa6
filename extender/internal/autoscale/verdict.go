package autoscale

import (
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/extender/internal/ledger"
)

// The reasons of a pod's ScaleUp condition, which is true only for the first.
const (
	ReasonStandIn        = "StandIn"
	ReasonStandInRefused = "StandInRefused"
	ReasonQueued         = "Queued"
	ReasonExpendable     = "Expendable"
	ReasonBackOff        = "BackOff"
	ReasonGaveUp         = "GaveUp"
)

// Reasons lists them all.
var Reasons = []string{ReasonStandIn, ReasonStandInRefused, ReasonQueued, ReasonExpendable, ReasonBackOff, ReasonGaveUp}

// reasonWithheld takes the place of Unschedulable, on which autoscalers act, while a pod backs off.
// An admission policy of the chart keeps the scheduler from writing that back.
const reasonWithheld = "ScaleUpBackOff"

// Verdict is what a pod's ScaleUp condition is to say. With no reason it is to have none.
type Verdict struct {
	Pod             *ledger.Pod
	Reason, Message string
	Failures        int
}

func verdict(pod *ledger.Pod, reason, message string) Verdict {
	return Verdict{Pod: pod, Reason: reason, Message: message, Failures: pod.Scaling.Failures}
}

// PastQuota returns the verdict on a pod that may not ask for a node, and whose PodScheduled condition says why.
func PastQuota(pod *ledger.Pod) Verdict { return verdict(pod, "", "") }

// Patch returns the write that carries out the verdict, or nil if the pod is up to date.
func (v Verdict) Patch(now time.Time) *PodPatch {
	patch := newPodPatch(v.Pod.Version.String())
	switch told := v.Pod.Scaling.ScaleUp; {
	case v.Reason == "" && told != nil:
		patch.removeCondition(share.ConditionScaleUp)
	case v.Reason != "" && (told == nil || told.Reason != v.Reason || told.Message != v.Message):
		status := corev1.ConditionFalse
		if v.Reason == ReasonStandIn {
			status = corev1.ConditionTrue
		}
		patch.setCondition(condition{Type: share.ConditionScaleUp, Status: status, Reason: v.Reason, Message: v.Message, LastTransitionTime: metav1.NewTime(now)})
	}
	if v.Failures != v.Pod.Scaling.Failures {
		patch.Metadata.Annotations[failuresAnnotation] = new(strconv.Itoa(v.Failures))
	}
	if !v.Pod.Bound() {
		switch withheld, reason := v.Reason == ReasonBackOff || v.Reason == ReasonGaveUp, v.Pod.Constraints.Reason; {
		case withheld && reason == corev1.PodReasonUnschedulable:
			patch.setCondition(condition{Type: corev1.PodScheduled, Reason: reasonWithheld})
		case !withheld && reason == reasonWithheld:
			patch.release(now)
		}
	}
	return patch.orNil()
}

// PodPatch is a strategic merge patch of a pod's status subresource. Apply configurations cannot say "remove".
type PodPatch struct {
	Metadata struct {
		ResourceVersion string             `json:"resourceVersion,omitempty"`
		Labels          map[string]*string `json:"labels,omitempty"`
		Annotations     map[string]*string `json:"annotations,omitempty"`
	} `json:"metadata"`
	Status struct {
		Conditions []condition `json:"conditions,omitempty"`
	} `json:"status"`
}

type condition struct {
	Type               corev1.PodConditionType `json:"type"`
	Status             corev1.ConditionStatus  `json:"status,omitempty"`
	Reason             string                  `json:"reason,omitempty"`
	Message            string                  `json:"message,omitempty"`
	LastTransitionTime metav1.Time             `json:"lastTransitionTime,omitzero"`
	Directive          string                  `json:"$patch,omitempty"`
}

func newPodPatch(version string) *PodPatch {
	p := &PodPatch{}
	p.Metadata.ResourceVersion, p.Metadata.Labels, p.Metadata.Annotations = version, map[string]*string{}, map[string]*string{}
	return p
}

func (p *PodPatch) setCondition(c condition) { p.Status.Conditions = append(p.Status.Conditions, c) }

func (p *PodPatch) removeCondition(kind corev1.PodConditionType) {
	p.setCondition(condition{Type: kind, Directive: "delete"})
}

// release shows a withheld pod to autoscalers again. It also wakes the pod, by which the admission policy knows the extender.
func (p *PodPatch) release(now time.Time) {
	p.setCondition(condition{Type: corev1.PodScheduled, Reason: corev1.PodReasonUnschedulable, Message: "a node may be asked for the pod again"})
	p.Metadata.Annotations[share.WokenAnnotation] = new(now.UTC().Format(time.RFC3339Nano))
}

func (p *PodPatch) orNil() *PodPatch {
	if len(p.Metadata.Labels)+len(p.Metadata.Annotations)+len(p.Status.Conditions) == 0 {
		return nil
	}
	return p
}
