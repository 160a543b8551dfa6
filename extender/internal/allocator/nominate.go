package allocator

import (
	"cmp"
	"slices"
	"time"

	"github.com/gpuslice/gpuslice/extender/internal/ledger"
	"github.com/gpuslice/gpuslice/extender/internal/placement"
)

// Nomination is a change to a waiting pod's nominated node, which makes the scheduler try it again.
type Nomination struct {
	Kind Kind
	Pod  *ledger.Pod
	// Node is empty for a Withdraw.
	Node string
	// Hold keeps the pod's place on the node, and lists any victims. A Withdraw has none.
	Hold *ledger.Assumption
}

// Kind says what a nomination does.
type Kind string

const (
	// Wake nominates a node that has room. It applies only to this version of the pod.
	Wake Kind = "wake"
	// Withdraw ends such a nomination. It applies only to this version of the pod.
	Withdraw Kind = "withdraw"
	// Preempt evicts the victims and nominates their node.
	Preempt Kind = "preempt"
)

// Nominate ends the holds that have expired, and returns the nominations that are
// due, with their places held. They make up for two gaps in the scheduler. It retries
// a refused pod only when a pod or a node changes, so it misses room that comes from
// a GPUNode or an expired hold. And it tries only a sample of the nodes.
func (a *Allocator) Nominate() (nominations []Nomination) {
	a.ledger.ExpireHolds(a.clock.Now())
	pods, freed := a.due()
	for _, pod := range pods {
		if a.ledger.Assumed(pod.UID) != nil {
			continue
		}
		w, found := a.waiter(pod.UID, func(w *waiter) { w.searchAll, w.nominated = false, "" })
		if !found {
			continue
		}
		// Each pod gets a new snapshot, which has the holds of those before it.
		now := a.clock.Now()
		if n := w.decide(a.evaluator, a.ledger.Snapshot(), freed, now); a.commit(w, n, now) {
			nominations = append(nominations, n)
		}
	}
	return nominations
}

// due returns the waiting pods that are worth a look, in the scheduler's order,
// and the nodes on which room may have appeared since the last call.
func (a *Allocator) due() (pods []*ledger.Pod, freed []string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	snapshot := a.ledger.Snapshot()
	for n := range snapshot.Nodes {
		if n.FreedAt > a.searched && n.Inventory != nil {
			freed = append(freed, n.Name)
		}
	}
	a.searched = snapshot.Generation
	for _, w := range a.waiters {
		if w.refused && (len(freed) > 0 || w.searchAll || w.nominated != "" || w.candidates != nil) {
			pods = append(pods, w.pod)
		}
	}
	slices.SortFunc(pods, func(p, q *ledger.Pod) int {
		return cmp.Or(cmp.Compare(q.Priority, p.Priority), p.Constraints.Created.Compare(q.Constraints.Created), cmp.Compare(p.UID, q.UID))
	})
	return pods, freed
}

// decide returns the nomination for a waiter that has no hold, or the zero value. It changes nothing.
func (w waiter) decide(e *placement.Evaluator, s *ledger.Snapshot, freed []string, now time.Time) Nomination {
	names := slices.Values(freed)
	// A wake that has outlived its hold has failed, so any other node is worth a try.
	if w.searchAll || w.nominated != "" {
		names = s.Names
	}
	kind, node := Wake, w.findNode(e, s, names)
	var victims []*ledger.Pod
	if node == nil && w.preemptionDue(now) {
		kind = Preempt
		node, victims = e.FindVictims(s, w.pod, w.candidates)
	}
	if node != nil {
		if hold, err := e.Place(w.pod, node, victims...); err == nil {
			hold.Expires = now.Add(holdTime)
			return Nomination{Kind: kind, Pod: w.pod, Node: node.Name, Hold: hold}
		}
	}
	if w.nominated != "" && w.nominated == w.pod.Constraints.NominatedNode {
		return Nomination{Kind: Withdraw, Pod: w.pod}
	}
	return Nomination{}
}

func (w waiter) preemptionDue(now time.Time) bool {
	return w.candidates != nil && !now.Before(w.preemptAt)
}

// commit records what was decided on a copy of a waiter, and reports whether there is a nomination to write.
func (a *Allocator) commit(before waiter, n Nomination, now time.Time) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	w := a.waiters[before.pod.UID]
	if w == nil {
		return false
	}
	// During the decision the scheduler may have preempted for the pod or placed it, or the room may have gone.
	outdated := n.Kind == Preempt && w.candidates == nil ||
		n.Hold != nil && (a.ledger.Assumed(w.pod.UID) != nil || a.ledger.Assume(n.Hold) != nil)
	switch {
	case outdated:
		w.searchAll, w.nominated = true, before.nominated
		return false
	case n.Kind == Wake:
		w.woken[n.Node], w.nominated, w.candidates = now, n.Node, nil
	case n.Kind == Preempt, before.preemptionDue(now) && slices.Equal(w.candidates, before.candidates):
		w.candidates, w.preemptAt = nil, now.Add(preemptionBackoff)
	}
	return n.Kind != ""
}

// Undo takes back a nomination that could not be written, so that Nominate decides
// on the pod again. The same write is not retried: its reasons may have passed.
func (a *Allocator) Undo(n Nomination) {
	if n.Kind == Withdraw {
		a.waiter(n.Pod.UID, func(w *waiter) { w.nominated = n.Pod.Constraints.NominatedNode })
		return
	}
	a.ledger.Forget(n.Hold)
	a.waiter(n.Pod.UID, func(w *waiter) {
		delete(w.woken, n.Node)
		w.searchAll, w.nominated = true, ""
	})
}
