// Package placement answers "what if": whether a pod can go on a node, on which cards, and
// what the cluster would then look like. It holds the only test of fit, which filter, bind,
// the queue, evictions, resizes and autoscaling all use. It changes nothing in the ledger.
package placement

import (
	"errors"
	"slices"

	"github.com/gpuslice/gpuslice/extender/internal/ledger"
	"github.com/gpuslice/gpuslice/extender/internal/pack"
)

// sample is the number of nodes with room that Best looks at. By default the scheduler stops at as many, of 5,000.
const sample = 500

// Evaluator holds the strategies by which nodes and cards are scored, and their scratch space.
// Neither it nor its Trials are safe for concurrent use.
type Evaluator struct {
	// packer places every pod but those of the spreading profile.
	packer, spreader *pack.Placer
	summed           int
	// next is the position of the node at which Best goes on, if it last stopped short.
	next int
}

// NewEvaluator returns an Evaluator that packs by the given strategy.
func NewEvaluator(strategy pack.Strategy) (*Evaluator, error) {
	packer, packerErr := pack.NewPlacer(strategy)
	spreader, spreaderErr := pack.NewPlacer(pack.Spread)
	return &Evaluator{packer: packer, spreader: spreader}, errors.Join(packerErr, spreaderErr)
}

// Observe tells the packing strategy of new pods, from which it forecasts those to come.
func (e *Evaluator) Observe(demands ...*pack.Demand) {
	for _, demand := range demands {
		e.packer.Observe(demand)
	}
}

// Work counts the pods that were summed and the cards that were tried so far, by which searches bound themselves.
func (e *Evaluator) Work() int { return e.summed + e.packer.Steps() + e.spreader.Steps() }

// Spend counts work that a search has done by itself.
func (e *Evaluator) Spend(work int) { e.summed += work }

// Trial is a snapshot with changes that may never be made. It is a value: each change returns another.
type Trial struct {
	*ledger.Snapshot
	*Evaluator
	// kept is quota that the pods which are tried must leave for others.
	kept ledger.Charges
}

// Trial starts from a snapshot.
func (e *Evaluator) Trial(s *ledger.Snapshot) Trial { return Trial{Snapshot: s, Evaluator: e} }

// Keeping returns a trial in which pods must leave that much of their namespace's quota.
func (t Trial) Keeping(kept ledger.Charges) Trial {
	t.kept = kept
	return t
}

// Remove returns the trial without some bound pods.
func (t Trial) Remove(pods ...*ledger.Pod) Trial {
	for _, pod := range pods {
		t.Snapshot = t.Edit(pod.Node, func(n *ledger.NodeInfo) { n.Remove(pod) })
	}
	return t
}

// Place returns the trial with a pod in the place that was found for it.
func (t Trial) Place(a *ledger.Assumption) Trial {
	ends := func(hold *ledger.Assumption) bool {
		return hold.Pod.Is(a.Pod) || !hold.Kept && hold.Pod.In(a.Displaced)
	}
	t.Snapshot = t.Edit(a.Node, func(n *ledger.NodeInfo) { n.Assumed = append(slices.DeleteFunc(n.Assumed, ends), a) })
	return t
}

// Best returns an unbound pod's best place on the nodes that are kept, or nil. Of many with room it looks at a sample.
func (t Trial) Best(pod *ledger.Pod, keep func(*ledger.NodeInfo) bool) *ledger.Assumption {
	c := t.For(pod)
	// As in Filter, holds give way only if they must.
	for _, outranking := range []bool{false, true} {
		var best scoredNode
		for left, fitting := t.NodeCount(), 0; left > 0 && (fitting < sample || best.node == nil); left-- {
			t.next = (t.next + 1) % t.NodeCount()
			n := t.NodeAt(t.next)
			var absent []*ledger.Pod
			if outranking {
				absent = outranked(n, pod)
			}
			if n.Inventory == nil || len(absent) == 0 && (outranking || !n.View.MayFit(pod.Demand) && !n.Assumes(pod)) {
				continue
			}
			t.summed++
			if scored := c.score(n, absent); !scored.Refused() {
				fitting++
				if scored.beats(best) && keep(n) && c.Admits(n, nil) {
					best = scored
				}
			}
		}
		// Passing over a node is quicker than summing a pod.
		t.summed += t.NodeCount() / 4
		if best.node != nil {
			place, _ := c.Fit(best.node)
			return place
		}
	}
	return nil
}

// Leaving reports whether a bound pod is terminating, or is being evicted for a pod that is to have its room.
func (t Trial) Leaving(pod *ledger.Pod) bool {
	return pod.Terminating || slices.ContainsFunc(t.Node(pod.Node).Assumed, func(a *ledger.Assumption) bool { return !a.Kept && pod.In(a.Victims) })
}

// Anywhere keeps every node.
func Anywhere(*ledger.NodeInfo) bool { return true }
