package allocator

import (
	"cmp"
	"slices"
	"time"

	"github.com/gpuslice/gpuslice/extender/internal/ledger"
)

// wakesPerRound bounds the writes of one call of Nominate that hold nothing, and so that no room limits.
const wakesPerRound = 100

// Nomination is a write to a waiting pod, which makes the scheduler try it again if the extender was what refused it.
type Nomination struct {
	Kind Kind
	Pod  *ledger.Pod
	// Node is to be the pod's nominated node, and Hold keeps its place there. A Wake may have neither, and a Withdraw has neither.
	Node string
	Hold *ledger.Assumption
}

// Kind says what a nomination does.
type Kind string

const (
	// Wake has the pod tried again. It names a node only for a pod that the extender has just refused,
	// since any other may be waiting for something else by now. It applies only to this version of the pod.
	Wake Kind = "wake"
	// Withdraw clears the pod's nominated node. It applies only to this version of the pod.
	Withdraw Kind = "withdraw"
	// Preempt evicts the hold's victims and nominates their node.
	Preempt Kind = "preempt"
)

// Nominate ends the holds that have expired, and returns the nominations that are due. They make up for
// three gaps in the scheduler. It retries a refused pod only when a pod or a node changes, so it misses
// room that comes from a GPUNode or an expired hold. It tries only a sample of the nodes. And it does
// not preempt where a node's totals have room.
func (a *Allocator) Nominate() (nominations []Nomination) {
	a.ledger.ExpireHolds(a.clock.Now())
	// Room that appears from here on is left for the next round.
	snapshot := a.ledger.Snapshot()
	pods, freed, since := a.due(snapshot)
	var unheld []*ledger.Pod
	for _, pod := range pods {
		// Pods that are woken together race for the room, so they must be of one priority.
		if len(unheld) == wakesPerRound || len(unheld) > 0 && pod.Priority < unheld[0].Priority {
			a.rewind(since)
			break
		}
		if a.ledger.Assumed(pod.UID) != nil {
			continue
		}
		w, found := a.waiter(pod.UID, func(w *waiter) { w.sampled, w.searchAll, w.retry, w.nominated = false, false, false, "" })
		if !found {
			continue
		}
		// Each pod gets a new snapshot, which has the holds of those before it.
		if d := a.decide(w, a.ledger.Snapshot(), freed); a.commit(w, d) {
			if nominations = append(nominations, d.Nomination); d.Kind == Wake && d.Hold == nil {
				unheld = append(unheld, pod)
			}
		}
	}
	return nominations
}

// due returns the waiting pods that are worth a look, in the scheduler's order,
// and the nodes on which room may have appeared since the given generation.
func (a *Allocator) due(snapshot *ledger.Snapshot) (pods []*ledger.Pod, freed []string, since uint64) {
	a.mu.Lock()
	defer a.mu.Unlock()
	since, a.searched = a.searched, snapshot.Generation
	for n := range snapshot.Nodes {
		if n.FreedAt > since && n.Inventory != nil {
			freed = append(freed, n.Name)
		}
	}
	a.noteEasedQuotas(snapshot)
	now := a.clock.Now()
	for _, w := range a.waiters {
		mayFit := w.refused && (len(freed) > 0 || w.sampled || w.searchAll)
		if (mayFit || w.retry || w.nominated != "" || w.preemptionDue(now)) && !now.Before(w.postponed) && w.pod.Constraints.Invalid == "" {
			pods = append(pods, w.pod)
		}
	}
	slices.SortFunc(pods, queueOrder)
	return pods, freed, since
}

// queueOrder puts waiting pods of higher priority first, and then the older.
func queueOrder(p, q *ledger.Pod) int {
	return cmp.Or(cmp.Compare(q.Priority, p.Priority), p.Constraints.Created.Compare(q.Constraints.Created), cmp.Compare(p.UID, q.UID))
}

// rewind has the next round offer the freed nodes again, for the pods that this one did not reach.
func (a *Allocator) rewind(generation uint64) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.searched = generation
}

// decision is a nomination, or none, with what led to it.
type decision struct {
	Nomination
	// room is the node with room for which the pod is woken.
	room string
	// searched is set if victims were looked for, and obstacle says what then stood in the way.
	searched bool
	obstacle string
}

// decide returns what to do for a waiter that has no hold. It changes nothing.
func (a *Allocator) decide(w waiter, s *ledger.Snapshot, freed []string) (d decision) {
	w.pod = a.withinQuota(s, w.pod)
	wake, names := Nomination{Kind: Wake, Pod: w.pod}, slices.Values(freed)
	if w.sampled || w.searchAll {
		names = s.Names
	}
	if w.sampled {
		if hold := a.newHold(w.pod, w.nominatedFor.findNode(a.evaluator, s, w.pod, names), nil); hold != nil {
			return decision{Nomination: Nomination{Kind: Wake, Pod: w.pod, Node: hold.Node, Hold: hold}, room: hold.Node}
		}
	} else if w.refused {
		if node := w.wokenFor.findNode(a.evaluator, s, w.pod, names); node != nil {
			d = decision{Nomination: wake, room: node.Name}
		}
	}
	nominated := w.pod.Constraints.NominatedNode
	unwanted := w.nominated == nominated
	if d.searched = d.room == "" && w.preemptionDue(a.clock.Now()); d.searched && !a.evaluator.Draining(s, w.pod, nominated) {
		if d.Nomination, d.obstacle = a.propose(w, s); d.Hold != nil {
			return d
		}
		unwanted = true
	}
	switch {
	case nominated != "" && unwanted:
		d.Nomination = Nomination{Kind: Withdraw, Pod: w.pod}
	case w.retry || d.searched && d.obstacle != w.obstacle:
		// The pod's reason changes only when it is tried.
		d.Nomination = wake
	}
	return d
}

// commit records what was decided on a copy of a waiter, and reports whether there is a nomination to write.
func (a *Allocator) commit(before waiter, d decision) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	w, now := a.waiters[before.pod.UID], a.clock.Now()
	if w == nil {
		return false
	}
	// During the decision the scheduler may have preempted for the pod or placed it, or the room may have gone.
	if a.ledger.Assumed(w.pod.UID) != nil || d.Hold != nil && a.ledger.Assume(d.Hold) != nil {
		w.sampled, w.searchAll = w.sampled || before.sampled, true
		w.nominated = cmp.Or(w.nominated, before.nominated)
		return false
	}
	if d.searched {
		w.obstacle, w.preemptAt = d.obstacle, now.Add(preemptionBackoff)
	}
	if (d.searched || d.room != "") && w.refusals == before.refusals {
		w.candidates = nil
	}
	if d.Hold != nil {
		w.nominated, w.proposal = d.Node, d.Hold
	}
	if d.room != "" {
		// If the scheduler does not call the extender now, the pod waits for something else.
		w.refused = w.refusals != before.refusals
		if d.Hold != nil {
			w.nominatedFor[d.room] = now
		} else {
			w.wokenFor[d.room] = now
		}
	}
	return d.Kind != ""
}

// Undo takes back a nomination that could not be written, so that Nominate decides
// on the pod again. The same write is not retried: its reasons may have passed.
func (a *Allocator) Undo(n Nomination) {
	if n.Hold != nil {
		a.ledger.Forget(n.Hold)
	}
	a.waiter(n.Pod.UID, func(w *waiter) {
		delete(w.nominatedFor, n.Node)
		w.evictingUntil, w.nominated = time.Time{}, ""
		if n.Kind == Wake {
			// Another try by the scheduler leads to the same decision, if that still holds.
			w.retry, w.preemptAt = true, time.Time{}
		} else {
			w.nominated = n.Pod.Constraints.NominatedNode
		}
	})
}

// Postpone is Undo for a write that was refused. The pod is left alone for longer each time, so that it delays no other.
func (a *Allocator) Postpone(n Nomination) {
	a.Undo(n)
	a.waiter(n.Pod.UID, func(w *waiter) {
		w.backoff = min(max(2*w.backoff, time.Second), wakeWindow)
		w.postponed = a.clock.Now().Add(w.backoff)
	})
}
