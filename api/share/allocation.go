package share

import (
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
)

// Allocation is the extender's record of the cards that a pod was given.
type Allocation struct {
	Containers []ContainerAllocation `json:"containers"`
	// Revision rises with each change after the Binding.
	Revision int64 `json:"revision,omitempty"`
}

// ContainerAllocation is what one container was given.
type ContainerAllocation struct {
	Name  string  `json:"name"`
	Cards []Grant `json:"cards"`
	// BookedMiB holds the memory that an exclusive share books, by UUID. Its grants are what it may use of that.
	BookedMiB map[string]int64 `json:"bookedMiB,omitempty"`
	// Target is the size that a resize is to give the container. Until the agent has applied it,
	// Cards holds the larger of the old size and the new, so a reader that knows only Cards books enough.
	Target []Grant `json:"target,omitempty"`
}

// Add gives the container its share of one more card, which has the given usable memory.
func (c *ContainerAllocation) Add(s Share, uuid string, usableMiB int64) {
	c.Cards = append(c.Cards, Grant{UUID: uuid, Use: s.LimitOn(usableMiB)})
	if !s.Exclusive {
		return
	}
	if c.BookedMiB == nil {
		c.BookedMiB = map[string]int64{}
	}
	c.BookedMiB[uuid] = usableMiB
}

// Grant is an amount of one named card.
type Grant struct {
	UUID string `json:"uuid"`
	Use
}

// AllocationOf reads the Allocation among a pod's annotations. It returns nil if there is none.
func AllocationOf(annotations map[string]string) (*Allocation, error) {
	return decode[Allocation](annotations, AllocationAnnotation)
}

// Encode returns the value of AllocationAnnotation.
func (a Allocation) Encode() (string, error) { return encode(a) }

// Grants returns the named container's cards.
func (a Allocation) Grants(container string) []Grant {
	for _, c := range a.Containers {
		if c.Name == container {
			return c.Cards
		}
	}
	return nil
}

// Bookings is Grants, with the memory that each books.
func (a Allocation) Bookings(container string) []Grant {
	i := slices.IndexFunc(a.Containers, func(c ContainerAllocation) bool { return c.Name == container })
	if i < 0 {
		return nil
	}
	grants := slices.Clone(a.Containers[i].Cards)
	for j, g := range grants {
		grants[j].MemoryMiB = max(g.MemoryMiB, a.Containers[i].BookedMiB[g.UUID])
	}
	return grants
}

// Booked returns what the pod holds of each card, by UUID. As with CPU, init
// containers count by their peak, each beside the native sidecars that start
// before it, and native sidecars count beside the app containers.
func (a Allocation) Booked(spec *corev1.PodSpec) map[string]Use {
	lasting, peak := map[string]Use{}, map[string]Use{}
	for i := range spec.InitContainers {
		c := &spec.InitContainers[i]
		sidecar := c.RestartPolicy != nil && *c.RestartPolicy == corev1.ContainerRestartPolicyAlways
		for _, g := range a.Bookings(c.Name) {
			running := lasting[g.UUID].Plus(g.Use)
			peak[g.UUID] = peak[g.UUID].Max(running)
			if sidecar {
				lasting[g.UUID] = running
			}
		}
	}
	for i := range spec.Containers {
		for _, g := range a.Bookings(spec.Containers[i].Name) {
			lasting[g.UUID] = lasting[g.UUID].Plus(g.Use)
			peak[g.UUID] = peak[g.UUID].Max(lasting[g.UUID])
		}
	}
	return peak
}

func (a Allocation) validate() error {
	return validateContainers(a.Containers, func(c ContainerAllocation) string { return c.Name })
}

func (c ContainerAllocation) validate() error {
	if len(c.Cards) < 1 || len(c.Cards) > MaxCards {
		return fmt.Errorf("has %d cards, want 1 to %d", len(c.Cards), MaxCards)
	}
	if !c.targetFits() {
		return errors.New("target is not within cards")
	}
	for i, g := range c.Cards {
		switch {
		case g.UUID == "" || slices.ContainsFunc(c.Cards[:i], func(h Grant) bool { return h.UUID == g.UUID }):
			return fmt.Errorf("cards[%d]: uuid %q is empty or repeated", i, g.UUID)
		case g.MemoryMiB < 0 || g.MemoryMiB > maxMemoryMiB:
			return fmt.Errorf("cards[%d]: memoryMiB is %d, want 0 to %d", i, g.MemoryMiB, maxMemoryMiB)
		case c.BookedMiB[g.UUID] < 0 || c.BookedMiB[g.UUID] > maxMemoryMiB:
			return fmt.Errorf("cards[%d]: bookedMiB is %d, want 0 to %d", i, c.BookedMiB[g.UUID], maxMemoryMiB)
		case g.ComputeMilli < 0 || g.ComputeMilli > WholeCompute:
			return fmt.Errorf("cards[%d]: computeMilli is %d, want 0 to %d", i, g.ComputeMilli, WholeCompute)
		}
	}
	return nil
}
