package pack

import (
	"hash/maphash"
	"slices"

	"github.com/gpuslice/gpuslice/api/share"
)

// Penalty says how badly some cards suit a pod. Lower is better, and outranks any score.
type Penalty int64

// Each of these counts for more than all of those after it can.
const (
	// siblingPenalty is for each pod on the card that the pod prefers to avoid.
	siblingPenalty Penalty = 1 << 40
	// modelPenalty is for each model that the pod prefers to the card's.
	modelPenalty Penalty = 1 << 16
	// starvingPenalty is for a card on which a pod would get next to no compute.
	starvingPenalty Penalty = 1
)

// heavyComputeMilli is the most compute that can be booked on a card and still leave time for pods that book none.
const heavyComputeMilli = 750

// starves reports whether a share would put a pod that books no compute on a card whose compute is heavily booked.
// That pod may be the share's own, or one that is on the card already.
func (n *Node) starves(card int, use share.Use) bool {
	booked := share.WholeCompute - n.free[card].ComputeMilli
	return booked+use.ComputeMilli > heavyComputeMilli && (use.ComputeMilli == 0 || n.representative(card).holders.memoryOnlyMiB > 0)
}

// sparing returns what pods can still book of a card without starving one that books no compute.
func sparing(free share.Use) share.Use {
	free.ComputeMilli = max(free.ComputeMilli-(share.WholeCompute-heavyComputeMilli), 0)
	return free
}

// AntiAffinity returns how firmly the demand keeps off its siblings' cards. It is empty if it does not.
func (d *Demand) AntiAffinity() share.AntiAffinity { return d.limits.CardAntiAffinity }

// WithSiblings returns the node as one pod with anti-affinity sees it. counts holds the
// other pods of its controller on each card, or is nil. No node made from the result has them.
func (n *Node) WithSiblings(counts []int) *Node {
	if !slices.ContainsFunc(counts, func(count int) bool { return count > 0 }) {
		return n
	}
	h := newHash()
	maphash.WriteComparable(&h, n.state)
	for _, count := range counts {
		maphash.WriteComparable(&h, count)
	}
	seen := *n
	seen.siblings, seen.state = counts, h.Sum64()
	return &seen
}

// affinity returns the penalty of a card for the next container, and whether same-card and anti-affinity allow it.
func (s *search) affinity(card int, use share.Use) (penalty Penalty, allowed bool) {
	if s.demand.limits.SameCard && len(s.chosen) > 0 && s.chosen[0].card != card {
		return 0, false
	}
	if s.siblings != nil && s.siblings[card] > 0 {
		if s.demand.AntiAffinity() == share.AntiAffinityRequired {
			return 0, false
		}
		penalty = Penalty(s.siblings[card]) * siblingPenalty
	}
	if s.node.starves(card, use) {
		penalty += starvingPenalty
	}
	return penalty + s.eligibility.match(s.demand, s.node.representative(card).Model).penalty, true
}

// penalty returns that of the cards that were chosen.
func (s *search) penalty() (sum Penalty) {
	for i := range s.chosen {
		sum += s.chosen[i].penalty
	}
	return sum
}

// equallyPreferred returns the first of the sorted options, and those after it that have the same penalty.
func equallyPreferred(options []option) []option {
	if end := slices.IndexFunc(options, func(o option) bool { return o.penalty != options[0].penalty }); end >= 0 {
		return options[:end]
	}
	return options
}

// runWithoutSiblings is run as if the pod's siblings were elsewhere.
func (s *search) runWithoutSiblings() bool {
	siblings := s.siblings
	s.siblings = nil
	found := s.run()
	s.siblings = siblings
	return found
}

// arrangementCause says why a run has found no cards, although each container has room by itself.
func (s *search) arrangementCause() Cause {
	switch {
	case s.gaveUp():
		return SearchLimit
	case s.siblings != nil && s.runWithoutSiblings():
		return BesideSibling
	case s.demand.limits.SameCard:
		return NoSameCard
	}
	return NoArrangement
}
