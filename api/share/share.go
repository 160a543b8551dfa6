// Package share defines a share of a GPU, the keys by which pods ask for one,
// and the two records that carry it from the webhook through the extender to
// the node agent.
package share

import (
	"errors"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
)

const (
	// MiB is the unit in which card memory is booked.
	MiB = 1 << 20
	// WholeCompute is all of one card's compute, in the thousandths in which it is booked.
	WholeCompute = 1000
	// MaxCards is the most cards that one container can ask for.
	MaxCards = 64
)

// Share is what one container may use of each of its cards. Exactly one of
// MemoryMiB and MemoryFraction is set. The zero value means no GPU.
type Share struct {
	// Cards is the number of distinct cards.
	Cards int `json:"cards"`
	// MemoryMiB is the memory on each card, where it was asked for in bytes.
	MemoryMiB int64 `json:"memoryMiB,omitempty"`
	// MemoryFraction is the part of each card's usable memory.
	MemoryFraction Fraction `json:"memoryFraction,omitzero"`
	// Compute is the part of each card's compute. Zero reserves none.
	Compute Fraction `json:"compute,omitzero"`
	// Exclusive keeps all other shares off the cards. The memory is still a limit.
	Exclusive bool `json:"exclusive,omitempty"`
}

// Use is an amount of one card.
type Use struct {
	MemoryMiB    int64 `json:"memoryMiB"`
	ComputeMilli int64 `json:"computeMilli,omitempty"`
}

// Plus returns the sum of two amounts.
func (u Use) Plus(v Use) Use {
	return Use{MemoryMiB: u.MemoryMiB + v.MemoryMiB, ComputeMilli: u.ComputeMilli + v.ComputeMilli}
}

// Max returns the larger memory and the larger compute of two amounts.
func (u Use) Max(v Use) Use {
	return Use{MemoryMiB: max(u.MemoryMiB, v.MemoryMiB), ComputeMilli: max(u.ComputeMilli, v.ComputeMilli)}
}

// On returns what the share takes of a card with the given usable memory.
func (s Share) On(usableMiB int64) Use {
	use := s.LimitOn(usableMiB)
	if s.Exclusive {
		use.MemoryMiB = max(use.MemoryMiB, usableMiB)
	}
	return use
}

// LimitOn returns what the share may use of such a card. That is what it takes, unless it is exclusive.
func (s Share) LimitOn(usableMiB int64) Use {
	return Use{
		MemoryMiB:    s.MemoryMiB + s.MemoryFraction.Of(usableMiB),
		ComputeMilli: s.Compute.Of(WholeCompute),
	}
}

// Resources returns the share as it stands in an admitted container's requests
// and limits. Each resource counts only what was asked in it, rounded down, so
// a node's totals never refuse a pod that its cards would hold.
func (s Share) Resources() corev1.ResourceList {
	list := corev1.ResourceList{}
	cards := int64(s.Cards)
	if percent := s.Compute.Of(100) * cards; percent > 0 {
		list[ResourceCompute] = *resource.NewQuantity(percent, resource.DecimalSI)
	}
	if s.MemoryMiB > 0 {
		list[ResourceMemory] = *resource.NewQuantity(s.MemoryMiB*cards*MiB, resource.BinarySI)
	}
	if cards > 1 {
		list[ResourceCards] = *resource.NewQuantity(cards, resource.DecimalSI)
	}
	return list
}

// String describes the share for people.
func (s Share) String() string {
	cards := "a card"
	if s.Cards > 1 {
		cards = fmt.Sprintf("each of %d cards", s.Cards)
	}
	memory := fmt.Sprintf("%d MiB", s.MemoryMiB)
	if s.MemoryMiB == 0 {
		memory = s.MemoryFraction.percent() + " memory"
	}
	switch {
	case s.Cards == 0:
		return "no GPU"
	case s.Compute.IsZero():
		return memory + " of " + cards
	case s.Compute == s.MemoryFraction:
		return s.Compute.percent() + " of " + cards
	default:
		return fmt.Sprintf("%s and %s compute of %s", memory, s.Compute.percent(), cards)
	}
}

// maxMemoryMiB is far above any card, and keeps sums of bytes inside an int64.
const maxMemoryMiB = 1 << 30

func (s Share) validate() error {
	switch {
	case s.Cards < 1 || s.Cards > MaxCards:
		return fmt.Errorf("cards is %d, want 1 to %d", s.Cards, MaxCards)
	case s.MemoryMiB < 0 || s.MemoryMiB > maxMemoryMiB:
		return fmt.Errorf("memoryMiB is %d, want 1 to %d", s.MemoryMiB, maxMemoryMiB)
	case (s.MemoryMiB == 0) == s.MemoryFraction.IsZero():
		return errors.New("want exactly one of memoryMiB and memoryFraction")
	}
	return nil
}
