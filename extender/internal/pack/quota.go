package pack

import (
	"fmt"
	"hash/maphash"
	"slices"
	"strconv"
	"strings"

	"github.com/gpuslice/gpuslice/api/share"
)

// Cards is an amount in billionths of a card. Sizes are rounded down to it, so three thirds are no more than one.
type Cards int64

// WholeCard is one card.
const WholeCard Cards = 1e9

// Float returns the number of cards, rounded up to thousandths so that a sum which passes a limit is seen to.
func (c Cards) Float() float64 {
	const thousandth = WholeCard / 1000
	return float64((c+thousandth-1)/thousandth) / 1000
}

func (c Cards) String() string { return strconv.FormatFloat(c.Float(), 'f', -1, 64) }

// Kind is all that a quota needs to know of a card.
type Kind struct {
	Model     string
	UsableMiB int64
}

// Kind returns the card's kind.
func (c *Card) Kind() Kind { return Kind{Model: c.Model, UsableMiB: c.UsableMiB} }

// Size returns the larger of an amount's parts of the memory and of the compute. UsableMiB must not be zero.
func (k Kind) Size(use share.Use) Cards {
	memory, usable := Cards(use.MemoryMiB), Cards(k.UsableMiB)
	return max(memory/usable*WholeCard+memory%usable*WholeCard/usable, Cards(use.ComputeMilli)*(WholeCard/share.WholeCompute))
}

// Limit is one of a quota's limits, and how much of it is taken.
type Limit struct {
	// Model is empty for the limit on all cards.
	Quota, Model  string
	Allowed, Used Cards
	// Claimed is kept for waiting pods that go first.
	Claimed Cards
}

// Counts reports whether the limit covers cards of a product name. An empty name is an unknown one, which could be any.
func (l Limit) Counts(product string) bool {
	return l.Model == "" || product == "" || share.MatchesModel([]string{l.Model}, product)
}

// Left is negative once a quota has been lowered past its use.
func (l Limit) Left() Cards { return l.Allowed - l.Used - l.Claimed }

// Excess is a limit that has no room for a pod.
type Excess struct {
	Limit
	Need Cards
}

// String gives the reason as Refusal does, with no comma.
func (e Excess) String() string {
	var claimed string
	if e.Claimed > 0 {
		claimed = fmt.Sprintf(" (and pods ahead of this one wait for %s)", e.Claimed)
	}
	return fmt.Sprintf("%s: the namespace has taken %s%s and the pod needs %s", e.Allowance(), e.Used, claimed, e.Need)
}

// Allowance says what the limit allows, and nothing that changes with other pods.
func (l Limit) Allowance() string {
	unit := "cards"
	if l.Allowed == WholeCard {
		unit = "card"
	}
	return "GPUQuota " + l.Quota + " allows " + l.Allowed.String() + " " + strings.TrimSpace(l.Model+" "+unit)
}

// Within returns the demand with these limits in place of its own. It fits only on cards that keep it within all of them.
func (d *Demand) Within(limits []Limit) *Demand {
	var most Cards
	for _, c := range d.requests {
		most += Cards(c.Cards) * WholeCard
	}
	// Far from its quota a demand is as any other, and shares their remembered answers.
	limits = slices.DeleteFunc(slices.Clone(limits), func(l Limit) bool { return most == 0 || l.Left() >= most })
	if len(limits)+len(d.quota) == 0 {
		return d
	}
	within := *d
	within.quota, within.quotaHash = nil, 0
	if len(limits) > 0 {
		h := newHash()
		for _, l := range limits {
			maphash.WriteComparable(&h, l)
		}
		within.quota, within.quotaHash = limits, h.Sum64()
	}
	return &within
}

// MostOfACard returns the most that the demand takes of one card, whatever its size.
func (d *Demand) MostOfACard() (most Cards) {
	for _, c := range d.requests {
		if c.MemoryMiB > 0 || c.Exclusive {
			return WholeCard
		}
		most += Cards(max(c.MemoryFraction.Of(int64(WholeCard)), c.Compute.Of(int64(WholeCard))))
	}
	return min(most, WholeCard)
}

// SizeOn returns what a quota counts for the demand on cards of one kind.
func (d *Demand) SizeOn(kind Kind) Cards {
	var total share.Use
	for _, c := range d.requests {
		use, cards := c.On(kind.UsableMiB), int64(c.Cards)
		total = c.stack(total, share.Use{MemoryMiB: use.MemoryMiB * cards, ComputeMilli: use.ComputeMilli * cards})
	}
	return kind.Size(total)
}

// excess returns a limit that the cards chosen so far pass.
func (s *search) excess(limits []Limit) (Excess, bool) {
	for _, limit := range limits {
		var need Cards
		for i, use := range s.peak {
			if card := s.node.representative(i); use != (share.Use{}) && s.counts(limit, card.Model) {
				need += card.Kind().Size(use)
			}
		}
		if need > 0 && need > limit.Left() {
			return Excess{Limit: limit, Need: need}, true
		}
	}
	return Excess{}, false
}

func (s *search) withinQuota() bool {
	_, over := s.excess(s.demand.quota)
	return !over
}

// counts is Limit.Counts with its answers remembered, since matching a name allocates.
func (s *search) counts(limit Limit, product string) bool {
	key := [2]string{limit.Model, product}
	counted, known := s.counted[key]
	if !known {
		if s.counted == nil || len(s.counted) >= maxModelAnswers {
			s.counted = map[[2]string]bool{}
		}
		counted = limit.Counts(product)
		s.counted[key] = counted
	}
	return counted
}

// blameQuota takes the refusal of a demand for want of room. It puts the quota in its place
// if that keeps the demand off cards that have the room, or off all of the node's cards.
func (s *search) blameQuota(r Refusal) Refusal {
	limits := s.demand.quota
	r.Resolvable = s.fitsOnceEmpty()
	s.demand, s.free = s.demand.Within(nil), s.node.free
	if !s.run() && (r.Resolvable || !s.fitsOnceEmpty()) {
		return r
	}
	if e, over := s.excess(limits); over {
		return Refusal{Cause: OverQuota, Resolvable: r.Resolvable, need: int64(e.Need), have: int64(e.Left()), withheld: e.String()}
	}
	return r
}
