package mutate

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	strictjson "sigs.k8s.io/json"

	"github.com/gpuslice/gpuslice/api/share"
)

// exactPrefix and a container's name form an annotation's key. It holds a share that
// the container's resources can only approximate, such as a policy's third of a
// card. Users can write it too, so each pass checks it like any other request.
const exactPrefix = "share.gpuslice.dev/"

// writeShares gives each container the resources of its share, in place of any other spelling.
func (m *mutator) writeShares(resources func(share.Share) corev1.ResourceList) {
	m.recordAnnotated()
	m.removeTranslated()
	for _, c := range m.containers {
		if c.requested.Cards == 0 {
			continue
		}
		m.removeResource(c, share.ResourceNVIDIA, c.requested.cause)
		m.writeResources(c, resources(c.requested.Share))
		if _, found := m.pod.Annotations[exactPrefix+c.Name]; !found && !c.annotated && !m.resourcesAreExact(c) {
			text, _ := json.Marshal(c.requested.Share) // A Share always marshals.
			m.setAnnotation(exactPrefix+c.Name, string(text), c.requested.cause)
		}
	}
}

// gatherLimits sets the Limits, if any container has a share.
func (m *mutator) gatherLimits() {
	var limits share.Limits
	for _, c := range m.containers {
		if c.requested.Cards > 0 {
			limits.Containers = append(limits.Containers, share.ContainerLimits{Name: c.Name, Share: c.requested.Share})
		}
	}
	if len(limits.Containers) == 0 {
		return
	}
	limits.Ceiling = share.Ceiling{MemoryMiB: m.policy.MaxMemoryMiB.Value, MemoryFraction: m.policy.MaxFraction.Value}
	limits.Enforcement.Memory, limits.Enforcement.Compute = m.policy.MemoryAction.Value, m.policy.ComputeAction.Value
	m.Limits = &limits
	m.chooseCards()
}

// resourcesOf returns a share's resources. There is always one, so that a
// scheduler that calls the extender only for these resources sees the pod.
func resourcesOf(s share.Share) corev1.ResourceList {
	list := s.Resources()
	if len(list) == 0 && s.Cards > 0 {
		list[share.ResourceCards] = *resource.NewQuantity(int64(s.Cards), resource.DecimalSI)
	}
	return list
}

// hasResourcesOf reports whether a container's limits are those that the share would give it, in a pod or in a template for Kueue.
func hasResourcesOf(c *container, s share.Share) bool {
	return s.Cards > 0 && (sameShareResources(c.Resources.Limits, resourcesOf(s)) || sameShareResources(c.Resources.Limits, countedResources(s)))
}

func sameShareResources(list, want corev1.ResourceList) bool {
	return !slices.ContainsFunc(share.ResourceNames(), func(name corev1.ResourceName) bool {
		have, has := list[name]
		wanted, wants := want[name]
		return has != wants || !equal(have, wanted)
	})
}

func (m *mutator) writeResources(c *container, want corev1.ResourceList) {
	if sameShareResources(c.Resources.Limits, want) && sameShareResources(c.Resources.Requests, want) {
		return
	}
	var written []string
	for _, name := range share.ResourceNames() {
		quantity, wanted := want[name]
		if !wanted {
			m.removeResource(c, name, c.requested.cause)
			continue
		}
		setResource(&c.Resources.Limits, name, quantity)
		setResource(&c.Resources.Requests, name, quantity)
		written = append(written, fmt.Sprintf("%s=%s", name, &quantity))
	}
	m.change(c.requested.cause, "container %s: set requests and limits %s", c.Name, strings.Join(written, ", "))
}

func (m *mutator) removeResource(c *container, name corev1.ResourceName, cause string) {
	if amount := m.amount(c, name); amount != "" {
		delete(c.Resources.Limits, name)
		delete(c.Resources.Requests, name)
		m.change(cause, "container %s: removed %s=%s", c.Name, name, amount)
	}
}

// resourcesAreExact reports whether a container's resources alone give its share.
func (m *mutator) resourcesAreExact(c *container) bool {
	s, err := m.resourceRequest(c).Share()
	return err == nil && s == c.requested.Share
}

// exactShare reads the share that an earlier pass kept for a container.
func (m *mutator) exactShare(c *container, nvidia cardCount) requestedShare {
	key := exactPrefix + c.Name
	text, found := m.pod.Annotations[key]
	if !found {
		return requestedShare{}
	}
	a := requestedShare{cause: "annotation " + key, at: m.annotationPath(key)}
	unknown, err := strictjson.UnmarshalStrict([]byte(text), &a.Share)
	if err == nil {
		_, err = share.Limits{Containers: []share.ContainerLimits{{Name: c.Name, Share: a.Share}}}.Encode()
	}
	if err != nil || len(unknown) > 0 || !m.isRequestable(a.Share) {
		m.refuse(a.at, text, "gpuslice writes this annotation, and would not write this here: remove it, and ask with %s", share.GPUAnnotation)
		return requestedShare{}
	}
	m.requireCount(a, nvidia)
	return a
}

// isRequestable reports whether a user could ask for the share in some other way.
// The exact annotation must give no more, such as memory that no quota counts.
func (m *mutator) isRequestable(s share.Share) bool {
	tiny := func(f share.Fraction) bool { return !f.IsZero() && f.Of(100) == 0 }
	if tiny(s.Compute) || tiny(s.MemoryFraction) || s.Exclusive && s.Compute != percent(100) {
		return false
	}
	return s.MemoryMiB > 0 || s.MemoryFraction == s.Compute ||
		slices.ContainsFunc(m.dialects, func(d *dialect) bool { return d.memoryFractions })
}

func setResource(list *corev1.ResourceList, name corev1.ResourceName, quantity resource.Quantity) {
	if *list == nil {
		*list = corev1.ResourceList{}
	}
	(*list)[name] = quantity.DeepCopy()
}

func equal(a, b resource.Quantity) bool { return !exceeds(a, b) && !exceeds(b, a) }

// exceeds reports whether a > b. Huge values are compared as floats, as Quantity.Cmp would expand every digit of 1e999999999.
func exceeds(a, b resource.Quantity) bool {
	if a.IsZero() || b.IsZero() {
		return a.Sign() > b.Sign()
	}
	const huge = 1e30
	if x, y := a.AsApproximateFloat64(), b.AsApproximateFloat64(); max(x, -x, y, -y) > huge {
		return x > y
	}
	return a.Cmp(b) > 0
}
