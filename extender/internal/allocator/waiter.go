package allocator

import (
	"iter"
	"maps"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/gpuslice/gpuslice/extender/internal/ledger"
	"github.com/gpuslice/gpuslice/extender/internal/placement"
)

const (
	// smallestSample is the number of feasible nodes below which the scheduler
	// has looked at every node. From there on it may have stopped early.
	smallestSample = 100
	// A pod is woken for maxWakes nodes at most within wakeWindow, and for each
	// once: the scheduler may refuse it there for reasons that the ledger can't see.
	// By the window's end the scheduler has retried the pod by itself.
	maxWakes   = 8
	wakeWindow = 5 * time.Minute
	// preemptionDelay gives the scheduler's own preemption the first turn, and
	// preemptionBackoff lets the watch show one preemption before the next is considered.
	preemptionDelay   = time.Second
	preemptionBackoff = 5 * time.Second
)

// waiter is a share pod that was tried and found no place.
type waiter struct {
	pod *ledger.Pod
	// refused marks a pod that an extender may have refused. The scheduler
	// knows by itself when to retry the others, so they are never nominated.
	refused bool
	// searchAll marks a pod that may fit on a node where nothing has changed.
	searchAll bool
	// woken holds when the pod was woken for each node.
	woken map[string]time.Time
	// nominated is the node of the last wake, until that is withdrawn.
	nominated string
	// candidates are the nodes on which to look for victims once preemptAt has passed.
	candidates []string
	preemptAt  time.Time
}

// Waiting counts the share pods that were tried and found no place.
func (a *Allocator) Waiting() int {
	a.mu.Lock()
	defer a.mu.Unlock()
	return len(a.waiters)
}

// waiter returns a copy of a pod's waiter to decide on, and then applies update, if any, to the original.
func (a *Allocator) waiter(uid types.UID, update func(*waiter)) (before waiter, found bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	w := a.waiters[uid]
	if w == nil {
		return waiter{}, false
	}
	maps.DeleteFunc(w.woken, func(_ string, at time.Time) bool { return a.clock.Since(at) > wakeWindow })
	before = *w
	before.woken = maps.Clone(w.woken)
	if update != nil {
		update(w)
	}
	return before, true
}

// updateWaiter follows a pod that the watch shows. The caller holds mu.
func (a *Allocator) updateWaiter(pod *ledger.Pod) {
	switch w := a.waiters[pod.UID]; {
	case !pod.WantsCards() || pod.Terminating || pod.Ended:
		delete(a.waiters, pod.UID)
	case w != nil && pod.Version >= w.pod.Version:
		// The scheduler clears a nomination when it has tried that node and failed.
		if w.nominated != "" && w.pod.Constraints.NominatedNode == w.nominated && pod.Constraints.NominatedNode == "" {
			a.ledger.ForgetHold(pod.UID)
		}
		w.pod = pod
	case w == nil && pod.Constraints.Unschedulable:
		a.waiters[pod.UID] = &waiter{pod: pod, woken: map[string]time.Time{}}
	}
}

// recordRefusal follows a pod that, on the snapshot, fits on none of the nodes that the scheduler offered.
func (a *Allocator) recordRefusal(pod *ledger.Pod, snapshot *ledger.Snapshot, offered, candidates []string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if pod = a.ledger.Latest(pod); pod == nil || !pod.WantsCards() || pod.Terminating {
		return
	}
	w := a.waiters[pod.UID]
	if w == nil {
		w = &waiter{woken: map[string]time.Time{}}
		a.waiters[pod.UID] = w
	}
	w.pod, w.refused = pod, true
	// Room that has appeared since the snapshot may have been offered to the waiters already, without this one.
	w.searchAll = w.searchAll || len(offered) >= smallestSample || snapshot.Generation < a.searched
	// The scheduler accepts these nodes, so they are worth another wake once they have room.
	maps.DeleteFunc(w.woken, func(name string, _ time.Time) bool { return slices.Contains(offered, name) })
	if !pod.Constraints.MayPreempt {
		return
	}
	if earliest := a.clock.Now().Add(preemptionDelay); w.candidates == nil && w.preemptAt.Before(earliest) {
		w.preemptAt = earliest
	}
	w.candidates = candidates
}

// findNode returns the best of the nodes for which the pod may still be woken, or nil.
func (w waiter) findNode(e *placement.Evaluator, s *ledger.Snapshot, names iter.Seq[string]) *ledger.NodeInfo {
	if len(w.woken) >= maxWakes {
		return nil
	}
	return e.FindNode(s, w.pod, names, slices.Collect(maps.Keys(w.woken)))
}
