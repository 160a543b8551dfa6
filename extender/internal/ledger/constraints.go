package ledger

import (
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	schedulinghelper "k8s.io/component-helpers/scheduling/corev1"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
	"k8s.io/klog/v2"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/api/v1alpha1"
)

// Constraints is what an unbound pod asks of its node, beside its demand.
type Constraints struct {
	// Invalid says why the pod can be placed nowhere, or is empty.
	Invalid string
	// warnOnly marks a share that is allowed to pass its memory limit.
	hasShare, warnOnly bool
	// Spread marks a pod of the spreading profile.
	Spread bool
	// Reason is that of the PodScheduled condition once the scheduler has tried the pod and failed, and empty before.
	Reason        string
	MayPreempt    bool
	NominatedNode string
	Created       time.Time

	nodeSelector map[string]string
	affinity     *corev1.Affinity
	tolerations  []corev1.Toleration
	// HasPreferences marks a pod with soft constraints, which only the scheduler can weigh.
	HasPreferences bool
	// Untracked marks a pod that another can block by something that the ledger does not track, such as a host port.
	Untracked bool
	// MustSpread marks a pod with a DoNotSchedule topology spread constraint.
	MustSpread bool
}

func newConstraints(pod *corev1.Pod, requests corev1.ResourceList, limits *share.Limits, limitsErr error) *Constraints {
	spec := &pod.Spec
	c := &Constraints{
		hasShare:       limits != nil,
		warnOnly:       limits != nil && limits.Enforcement.Memory == v1alpha1.MemoryWarn,
		Spread:         spec.SchedulerName == share.ProfileSpread,
		Reason:         pendingReason(pod),
		MayPreempt:     spec.PreemptionPolicy == nil || *spec.PreemptionPolicy != corev1.PreemptNever,
		NominatedNode:  pod.Status.NominatedNodeName,
		Created:        pod.CreationTimestamp.Time,
		nodeSelector:   spec.NodeSelector,
		affinity:       spec.Affinity,
		tolerations:    spec.Tolerations,
		HasPreferences: prefers(spec.Affinity) || spreads(spec, corev1.ScheduleAnyway),
		MustSpread:     spreads(spec, corev1.DoNotSchedule),
		Untracked:      hasUntrackedNeeds(spec, requests),
	}
	const fix = "check that the gpuslice webhook runs and covers this namespace and create the pod again"
	switch {
	case limitsErr != nil:
		c.Invalid = "the pod's share cannot be read (" + limitsErr.Error() + "): " + fix
	case limits == nil && share.Requested(pod):
		c.Invalid = "the pod asks for a share but has no annotation " + share.LimitsAnnotation + ": " + fix
	case limits != nil && limits.ExcessAnnotationBytes(pod.Annotations) > 0:
		c.Invalid = fmt.Sprintf("the pod's annotations leave no room for the record of its cards: remove %d bytes of them",
			limits.ExcessAnnotationBytes(pod.Annotations))
	}
	return c
}

func pendingReason(pod *corev1.Pod) string {
	for _, c := range pod.Status.Conditions {
		if c.Type == corev1.PodScheduled && c.Reason != corev1.PodReasonSchedulingGated {
			return c.Reason
		}
	}
	return ""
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

func hasUntrackedNeeds(spec *corev1.PodSpec, requests corev1.ResourceList) bool {
	for name := range requests {
		if name != corev1.ResourceCPU && name != corev1.ResourceMemory && !slices.Contains(share.ResourceNames(), name) {
			return true
		}
	}
	hasHostPort := func(c corev1.Container) bool {
		return slices.ContainsFunc(c.Ports, func(port corev1.ContainerPort) bool { return port.HostPort != 0 })
	}
	mayBeShared := func(v corev1.Volume) bool {
		return v.ConfigMap == nil && v.Secret == nil && v.Projected == nil && v.DownwardAPI == nil && v.EmptyDir == nil && v.HostPath == nil
	}
	return hasAntiAffinity(spec.Affinity) || spreads(spec, corev1.DoNotSchedule) || len(spec.ResourceClaims) > 0 ||
		slices.ContainsFunc(spec.Volumes, mayBeShared) || slices.ContainsFunc(spec.Containers, hasHostPort) || slices.ContainsFunc(spec.InitContainers, hasHostPort)
}

// NodeMatcher returns a test of whether the pod's selectors and tolerations let it on a node.
func (c *Constraints) NodeMatcher() func(*Node) bool {
	required := nodeaffinity.NewRequiredNodeAffinity(c.nodeSelector, c.affinity)
	isHard := func(taint *corev1.Taint) bool { return taint.Effect != corev1.TaintEffectPreferNoSchedule }
	return func(n *Node) bool {
		if n == nil {
			return false
		}
		// The API server has validated the terms, and one that is wrong matches nothing.
		matches, _ := required.Match(n.object())
		_, untolerated := schedulinghelper.FindMatchingUntoleratedTaint(klog.Background(), n.taints, c.tolerations, isHard, true)
		return matches && !untolerated
	}
}

// AffinityScorer returns the score that the pod's preferred node affinity gives to a node.
func (c *Constraints) AffinityScorer() func(*Node) int64 {
	var terms *nodeaffinity.PreferredSchedulingTerms
	if c.HasPreferences && c.affinity != nil && c.affinity.NodeAffinity != nil {
		// If the terms are wrong, the scheduler fails the pod and gives the reason.
		terms, _ = nodeaffinity.NewPreferredSchedulingTerms(c.affinity.NodeAffinity.PreferredDuringSchedulingIgnoredDuringExecution)
	}
	return func(n *Node) int64 {
		if terms == nil || n == nil {
			return 0
		}
		return terms.Score(n.object())
	}
}
