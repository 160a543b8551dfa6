package autoscale

import (
	"cmp"
	"slices"

	"github.com/gpuslice/gpuslice/extender/internal/ledger"
	"github.com/gpuslice/gpuslice/extender/internal/pack"
)

// room is a node in a simulation. It is a value, so a copy can be tried out and dropped.
type room struct {
	*ledger.NodeInfo
	// shares are the bound share pods that a drain would move.
	shares []*ledger.Pod
	// cards and totals are what is free after the pods that were planned here.
	cards   *pack.Node
	totals  ledger.Totals
	planned []*ledger.Assumption
}

// roomsOf returns the nodes that have anything to do with shares, by name.
func roomsOf(s *ledger.Snapshot) (rooms []room) {
	for n := range s.Nodes {
		if n.Node == nil {
			continue
		}
		r := room{NodeInfo: n, cards: n.View, totals: n.FreeTotals()}
		for _, pod := range n.Pods {
			if pod.Scaling != nil && pod.Scaling.Replacement != nil {
				r.shares = append(r.shares, pod)
			}
		}
		if n.Inventory != nil || len(r.shares) > 0 || n.Node.Scaling.Annotated {
			rooms = append(rooms, r)
		}
	}
	slices.SortFunc(rooms, func(a, b room) int { return cmp.Compare(a.Name, b.Name) })
	return rooms
}

// offersCards reports whether any card of a node takes new shares, room or not.
func offersCards(n *ledger.NodeInfo) bool {
	return slices.ContainsFunc(n.View.Cards(), func(card pack.Card) bool { return card.Withheld == "" })
}

// placers chooses cards as each profile would.
type placers struct{ tightest, emptiest *pack.Placer }

func newPlacers() placers {
	// Only an unknown strategy is an error.
	tightest, _ := pack.NewPlacer(pack.BestFit)
	emptiest, _ := pack.NewPlacer(pack.Spread)
	return placers{tightest, emptiest}
}

// place returns the room with an unbound pod in it, or why its cards do not take the pod.
func (p placers) place(pod *ledger.Pod, r room) (room, pack.Refusal) {
	placer := p.tightest
	if pod.Constraints.Spread {
		placer = p.emptiest
	}
	placement, refusal := placer.Place(pod.Demand, r.cards.WithSiblings(r.Siblings(pod, nil, r.planned)))
	if !refusal.Refused() {
		r.cards, r.totals = r.cards.With(placement), r.totals.Minus(pod)
		r.planned = append(slices.Clip(r.planned), ledger.NewAssumption(pod, r.NodeInfo, placement, nil))
	}
	return r, refusal
}
