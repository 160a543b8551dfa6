package ledger

import (
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	schedulinghelper "k8s.io/component-helpers/scheduling/corev1"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
	"k8s.io/klog/v2"

	"github.com/gpuslice/gpuslice/api/share"
)

// wish is what a pod that is not yet bound asks of its place, beside its demand.
type wish struct {
	// fault says why the pod can be placed nowhere.
	fault string
	// shares marks a pod that is to be given cards, and warns one that may pass its memory.
	shares, warns bool
	spread        bool
	// unschedulable is set once the scheduler has tried the pod and found no node.
	unschedulable bool
	preempts      bool
	nominated     string
	created       time.Time

	nodeSelector map[string]string
	affinity     *corev1.Affinity
	tolerations  []corev1.Toleration
	// soft marks a pod with preferences, which only the scheduler can weigh.
	soft bool
	// particular marks a pod that may need another to leave for more than its cards, CPU and memory.
	particular bool
}

func newWish(pod *corev1.Pod, requests corev1.ResourceList) *wish {
	spec := &pod.Spec
	return &wish{
		spread: spec.SchedulerName == share.ProfileSpread,
		unschedulable: slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
			return c.Type == corev1.PodScheduled && c.Reason == corev1.PodReasonUnschedulable
		}),
		preempts:     spec.PreemptionPolicy == nil || *spec.PreemptionPolicy != corev1.PreemptNever,
		nominated:    pod.Status.NominatedNodeName,
		created:      pod.CreationTimestamp.Time,
		nodeSelector: spec.NodeSelector,
		affinity:     spec.Affinity,
		tolerations:  spec.Tolerations,
		soft:         prefers(spec.Affinity) || spreads(spec, corev1.ScheduleAnyway),
		particular:   particular(spec, requests),
	}
}

func prefers(a *corev1.Affinity) bool {
	return a != nil &&
		(a.NodeAffinity != nil && len(a.NodeAffinity.PreferredDuringSchedulingIgnoredDuringExecution) > 0 ||
			a.PodAffinity != nil && len(a.PodAffinity.PreferredDuringSchedulingIgnoredDuringExecution) > 0 ||
			a.PodAntiAffinity != nil && len(a.PodAntiAffinity.PreferredDuringSchedulingIgnoredDuringExecution) > 0)
}

func spreads(spec *corev1.PodSpec, action corev1.UnsatisfiableConstraintAction) bool {
	return slices.ContainsFunc(spec.TopologySpreadConstraints, func(c corev1.TopologySpreadConstraint) bool {
		return c.WhenUnsatisfiable == action
	})
}

func particular(spec *corev1.PodSpec, requests corev1.ResourceList) bool {
	for name := range requests {
		if name != corev1.ResourceCPU && name != corev1.ResourceMemory && !slices.Contains(share.ResourceNames(), name) {
			return true
		}
	}
	hasHostPort := func(c corev1.Container) bool {
		return slices.ContainsFunc(c.Ports, func(port corev1.ContainerPort) bool { return port.HostPort != 0 })
	}
	hasClaim := func(v corev1.Volume) bool { return v.PersistentVolumeClaim != nil || v.Ephemeral != nil }
	return repels(spec.Affinity) || spreads(spec, corev1.DoNotSchedule) || slices.ContainsFunc(spec.Volumes, hasClaim) ||
		slices.ContainsFunc(spec.Containers, hasHostPort) || slices.ContainsFunc(spec.InitContainers, hasHostPort)
}

// admission returns a test of whether the pod's selectors and tolerations let it on a machine.
func (w *wish) admission() func(*Machine) bool {
	required := nodeaffinity.NewRequiredNodeAffinity(w.nodeSelector, w.affinity)
	bars := func(taint *corev1.Taint) bool { return taint.Effect != corev1.TaintEffectPreferNoSchedule }
	return func(m *Machine) bool {
		if m == nil {
			return false
		}
		// The API server has validated the terms, and one that is wrong matches nothing.
		if matches, _ := required.Match(m.node()); !matches {
			return false
		}
		_, barred := schedulinghelper.FindMatchingUntoleratedTaint(klog.Background(), m.taints, w.tolerations, bars, true)
		return !barred
	}
}

// liking returns the weight that the pod's preferred node affinity gives to each machine.
func (w *wish) liking() func(*Machine) int64 {
	indifferent := func(*Machine) int64 { return 0 }
	if !w.soft || w.affinity == nil || w.affinity.NodeAffinity == nil {
		return indifferent
	}
	terms, err := nodeaffinity.NewPreferredSchedulingTerms(w.affinity.NodeAffinity.PreferredDuringSchedulingIgnoredDuringExecution)
	if err != nil {
		// The scheduler fails the pod for it, with the reason.
		return indifferent
	}
	return func(m *Machine) int64 {
		if m == nil {
			return 0
		}
		return terms.Score(m.node())
	}
}
