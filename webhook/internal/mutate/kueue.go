package mutate

import (
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/webhook/internal/policy"
)

// QueueLabel marks an object that Kueue manages. Kueue counts the resources in its pod template, before any pod is admitted.
const QueueLabel = "kueue.x-k8s.io/queue-name"

// countedResources returns the resources by which Kueue counts all that a share books. They are the share's own,
// unless it takes a larger part of the memory than of the compute. No resource holds that part, so compute stands for it.
func countedResources(s share.Share) corev1.ResourceList {
	if s.MemoryFraction.Of(100) > s.Compute.Of(100) {
		s.Compute = s.MemoryFraction
	}
	return resourcesOf(s)
}

// isCounted reports whether a container's limits, as they stand, give Kueue its share and no other GPU.
func (m *mutator) isCounted(c *container) bool {
	if c.requested.Cards == 0 {
		return true
	}
	if m.amount(c, share.ResourceNVIDIA) != "" || slices.ContainsFunc(m.dialects, func(d *dialect) bool { return d.resourceOf(c) != "" }) {
		return false
	}
	// Memory that is not yet rounded to MiB is near enough.
	return sameShareResources(c.Resources.Limits, countedResources(c.requested.Share)) || c.requested.MemoryMiB > 0 && m.resourcesAreExact(c)
}

// uncounted reads a template's shares, and returns the containers that Kueue would miscount.
// It returns none for a template whose pods will be refused.
func (m *mutator) uncounted() []*container {
	if m.readShares(); len(m.Refusals) > 0 {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(m.containers), m.isCounted)
}

// ForKueue writes a template's shares into its resources. Its pods get the same shares as they
// would have without that. The result is empty if Kueue counts the template rightly as it is.
func ForKueue(template *corev1.Pod, root *field.Path, effective *policy.Effective) Result {
	m := newMutator(template, root, effective, HandOver{})
	if len(m.uncounted()) == 0 {
		return Result{}
	}
	m.writeShares(countedResources)
	if m.writeChanges(); len(m.Refusals) > 0 {
		return Result{}
	}
	m.Pod = m.pod
	return m.Result
}

// ReappliedForKueue lets a manifest be applied again over a template that ForKueue wrote, and that Kubernetes
// allows no change to. It returns nil unless the submitted template comes to the stored resources.
func ReappliedForKueue(template, stored *corev1.Pod, effective *policy.Effective) *corev1.Pod {
	m := newMutator(template, nil, effective.WithoutCeilings(), HandOver{})
	m.requestLimits()
	if m.readShares(); len(m.Refusals) > 0 {
		return nil
	}
	m.writeShares(countedResources)
	if !slices.EqualFunc(m.containers, newMutator(stored, nil, effective, HandOver{}).containers, func(a, b *container) bool {
		return sameShareResources(a.Resources.Limits, b.Resources.Limits) && sameShareResources(a.Resources.Requests, b.Resources.Requests)
	}) {
		return nil
	}
	if changes, found := stored.Annotations[share.ChangesAnnotation]; found {
		m.setAnnotation(share.ChangesAnnotation, changes, "")
	}
	return m.pod
}

// KueueWarnings names each share of a template that Kueue would miscount, with the spelling that it counts.
func KueueWarnings(template *corev1.Pod, root *field.Path, effective *policy.Effective) []string {
	m := newMutator(template, root, effective, HandOver{})
	uncounted := m.uncounted()
	m.Warnings = nil
	for _, c := range uncounted {
		m.warnUncounted(c)
	}
	return m.Warnings
}

// warnOfKueue is for a pod that Kueue manages by itself, and so counts as admission leaves it.
func (m *mutator) warnOfKueue() {
	for _, c := range m.containers {
		if m.pod.Labels[QueueLabel] != "" && !m.isCounted(c) {
			m.warnUncounted(c)
		}
	}
}

func (m *mutator) warnUncounted(c *container) {
	var limits []string
	counted := countedResources(c.requested.Share)
	for _, name := range share.ResourceNames() {
		if quantity, found := counted[name]; found {
			limits = append(limits, fmt.Sprintf("%s: %s", name, &quantity))
		}
	}
	m.warn("Kueue will miscount the share of container %s: ask for it only as {%s} in %s", c.Name, strings.Join(limits, ", "), m.resourcesPath(c).Child("limits"))
}
