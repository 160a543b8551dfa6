// Package placement answers questions about a snapshot of the ledger: which node
// a pod should get, which cards there, and which pods must leave for it. It
// changes nothing in the ledger. The caller commits what it returns.
package placement

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/gpuslice/gpuslice/extender/internal/ledger"
	"github.com/gpuslice/gpuslice/extender/internal/pack"
)

// ErrNoRoom means that the pod does not fit on the node.
var ErrNoRoom = errors.New("the pod no longer fits")

// Evaluator holds the strategies by which nodes and cards are scored. It is safe for concurrent use.
type Evaluator struct {
	// mu guards the placers' caches and scratch space. It is held for one pass
	// over the nodes or for one fit, and never for a whole search for victims.
	mu sync.Mutex
	// packer places every pod but those of the spreading profile.
	packer, spreader *pack.Placer
}

// NewEvaluator returns an Evaluator that packs by the given strategy.
func NewEvaluator(strategy pack.Strategy) (*Evaluator, error) {
	packer, packerErr := pack.NewPlacer(strategy)
	spreader, spreaderErr := pack.NewPlacer(pack.Spread)
	return &Evaluator{packer: packer, spreader: spreader}, errors.Join(packerErr, spreaderErr)
}

// Observe tells the packing strategy of a pod, from which it forecasts those to come. Call it once for each.
func (e *Evaluator) Observe(pod *ledger.Pod) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.packer.Observe(pod.Demand)
}

// Place chooses the pod's cards on a node from which the victims have left, or returns ErrNoRoom.
// It takes room that pods of lower priority hold only if there is no other.
func (e *Evaluator) Place(pod *ledger.Pod, n *ledger.NodeInfo, victims ...*ledger.Pod) (*ledger.Assumption, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	placement, refusal := e.placer(pod).Place(pod.Demand, e.view(pod, n, victims))
	if outranked := n.Outranked(pod); refusal.Refused() && len(outranked) > 0 {
		placement, refusal = e.placer(pod).Place(pod.Demand, e.view(pod, n, slices.Concat(victims, outranked)))
	}
	if refusal.Refused() {
		return nil, fmt.Errorf("%w on node %s: %s", ErrNoRoom, n.Name, cmp.Or(n.Unavailable(), refusal.String()))
	}
	return ledger.NewAssumption(pod, n, placement, victims), nil
}

func (e *Evaluator) placer(pod *ledger.Pod) *pack.Placer {
	if pod.Constraints.Spread {
		return e.spreader
	}
	return e.packer
}

// view returns what a node offers one pod once the victims have left. It leaves
// out the cards that are being freed for nominated pods that go before this one,
// as the scheduler does with the node's totals.
func (e *Evaluator) view(pod *ledger.Pod, n *ledger.NodeInfo, victims []*ledger.Pod) *pack.Node {
	view := n.View
	if len(victims) > 0 || n.Assumes(pod.UID) {
		view = n.ViewFor(pod, victims)
	}
	var drained *pack.Node
	var leaving []*ledger.Pod
	var planned []*ledger.Assumption
	for _, nominee := range n.Nominees {
		// Of two pods of equal priority that are nominated to one node, the first to be scheduled
		// wins. Neither counts on the other's victims.
		yields := pod.Constraints.NominatedNode != n.Name || len(victims) > 0
		goesFirst := nominee.Priority > pod.Priority || nominee.Priority == pod.Priority && yields
		if !goesFirst || nominee.Is(pod) {
			continue
		}
		if drained == nil {
			leaving = append(slices.DeleteFunc(slices.Clone(n.Pods), func(p *ledger.Pod) bool { return !p.Terminating }), pod)
			drained = n.Without(func(p *ledger.Pod) bool { return p.Terminating || p.Is(pod) })
		}
		offered := drained.WithSiblings(n.Siblings(nominee, leaving, planned))
		if placement, refusal := e.placer(nominee).Place(nominee.Demand, offered); !refusal.Refused() {
			drained, view = drained.With(placement), view.Keeping(placement)
			planned = append(planned, ledger.NewAssumption(nominee, n, placement, nil))
		}
	}
	return view.WithSiblings(n.Siblings(pod, victims, planned))
}
