package ledger

import (
	"cmp"
	"slices"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/extender/internal/pack"
)

// Charge is an amount that counts in quotas.
type Charge struct {
	// Product is empty for cards that no GPUNode describes.
	Product string
	Cards   pack.Cards
	// Borrowed marks what a pod takes that was admitted past its namespace's own cards.
	Borrowed bool
}

// Charges holds one Charge of each sort. It is never changed in place.
type Charges []Charge

// Plus returns the sum of both.
func (c Charges) Plus(more Charges) Charges { return c.add(more, 1) }

// Minus returns what is left without some.
func (c Charges) Minus(less Charges) Charges { return c.add(less, -1) }

func (c Charges) add(other Charges, sign pack.Cards) Charges {
	sum := slices.Clone(c)
	for _, charge := range other {
		charge.Cards *= sign
		if i := slices.IndexFunc(sum, func(s Charge) bool { return s.Product == charge.Product && s.Borrowed == charge.Borrowed }); i >= 0 {
			sum[i].Cards += charge.Cards
		} else {
			sum = append(sum, charge)
		}
	}
	return slices.DeleteFunc(sum, func(s Charge) bool { return s.Cards == 0 })
}

// Usage is what one namespace has taken of the cards.
type Usage struct {
	// Assumed is that of the reservations and holds, bar kept places.
	Booked, Assumed Charges
}

// Charges returns what a pod's grants on the node count for.
func (n *NodeInfo) Charges(pod *Pod, grants []share.Grant) (sum Charges) {
	if pod.Stuck {
		return nil
	}
	for _, g := range grants {
		// The GPUNode may only be late, so a card that it lacks counts for as much as it could.
		charge := Charge{Cards: cmp.Or(pod.mostOfACard, pack.WholeCard), Borrowed: pod.Borrowing}
		if card := n.Card(g.UUID); card != nil {
			charge.Product, charge.Cards = card.Model, card.Kind().Size(g.Use)
		}
		sum = sum.Plus(Charges{charge})
	}
	return sum
}

// recount brings the namespaces' usage from one state of a node to the next.
func (s *Snapshot) recount(old, next *NodeInfo) {
	edit := func(namespace string, change func(*Usage)) {
		usage := s.usage.get(namespace)
		change(&usage)
		s.usage = s.usage.with(namespace, usage, len(usage.Booked)+len(usage.Assumed) > 0)
	}
	differs := func(pod *Pod, from *NodeInfo) bool {
		return len(pod.Booked) > 0 && (old.Inventory != next.Inventory || !slices.Contains(from.Pods, pod))
	}
	for _, pod := range old.Pods {
		if differs(pod, next) {
			edit(pod.Namespace, func(u *Usage) { u.Booked = u.Booked.Minus(old.Charges(pod, pod.Booked)) })
		}
	}
	for _, pod := range next.Pods {
		if differs(pod, old) {
			edit(pod.Namespace, func(u *Usage) { u.Booked = u.Booked.Plus(next.Charges(pod, pod.Booked)) })
		}
	}
	for _, a := range old.Assumed {
		if !a.Kept && !slices.Contains(next.Assumed, a) {
			edit(a.Pod.Namespace, func(u *Usage) { u.Assumed = u.Assumed.Minus(a.Charges) })
			// The pod may have one on another node by now.
			latest := s.Assumed(a.Pod)
			s.assumed = s.assumed.with(string(a.Pod.UID), latest, latest != a && latest != nil)
		}
	}
	for _, a := range next.Assumed {
		if !a.Kept && !slices.Contains(old.Assumed, a) {
			edit(a.Pod.Namespace, func(u *Usage) { u.Assumed = u.Assumed.Plus(a.Charges) })
			s.assumed = s.assumed.with(string(a.Pod.UID), a, true)
		}
	}
}
