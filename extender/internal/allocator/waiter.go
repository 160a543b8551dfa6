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
	// refused marks a pod that an extender may have refused, and that was not woken since.
	// The scheduler knows by itself when to retry the others. refusals counts this extender's.
	refused  bool
	refusals int
	// pastQuota marks a pod that was past a quota at its last try. refusalsNoted is for noteEasedQuotas.
	pastQuota     bool
	refusalsNoted int
	// yieldingUntil is set when the pod lets those ahead of it have a quota's room. It outlasts the pod's next try.
	yieldingUntil time.Time
	// sampled marks a pod that was just refused on a sample of the nodes, searchAll one that
	// may fit on a node where nothing has changed, and retry one that is to be woken in any case.
	sampled, searchAll, retry bool
	// wokenFor and nominatedFor hold the wakes that named no node, and those that did.
	wokenFor, nominatedFor wakes
	// nominated is a nominated node that is withdrawn once the pod has no hold.
	nominated string
	// After a write that failed, none is made until postponed.
	postponed time.Time
	backoff   time.Duration

	// candidates are the nodes on which to look for victims once preemptAt has passed,
	// and obstacle is why the last search gave none.
	candidates []string
	preemptAt  time.Time
	obstacle   string
	// proposal is the hold of the last wake, until the scheduler has tried its node.
	proposal *ledger.Assumption
	// evictingUntil is when the watch should show the extender's last evictions.
	evictingUntil time.Time
}

func newWaiter(pod *ledger.Pod) *waiter {
	return &waiter{pod: pod, wokenFor: wakes{}, nominatedFor: wakes{}}
}

func (w waiter) preemptionDue(now time.Time) bool {
	return w.candidates != nil && !now.Before(w.preemptAt)
}

// wakes holds when a pod was woken for each node.
type wakes map[string]time.Time

// findNode returns the best of the nodes for which the pod may still be woken, or nil.
func (w wakes) findNode(e *placement.Evaluator, s *ledger.Snapshot, pod *ledger.Pod, names iter.Seq[string]) *ledger.NodeInfo {
	if len(w) >= maxWakes {
		return nil
	}
	return e.FindNode(s, pod, names, slices.Collect(maps.Keys(w)))
}

// forget drops the wakes that match.
func (w *waiter) forget(matches func(node string, at time.Time) bool) {
	maps.DeleteFunc(w.wokenFor, matches)
	maps.DeleteFunc(w.nominatedFor, matches)
}

// Waiting counts the share pods that were tried and found no place.
func (a *Allocator) Waiting() int {
	a.mu.Lock()
	defer a.mu.Unlock()
	return len(a.waiters)
}

// Waiters returns those pods as the watch last showed them, in the scheduler's order.
func (a *Allocator) Waiters() (pods []*ledger.Pod) {
	a.mu.Lock()
	for uid := range a.waiters {
		if pod := a.ledger.Pod(uid); pod != nil && pod.WantsCards() {
			pods = append(pods, pod)
		}
	}
	a.mu.Unlock()
	slices.SortFunc(pods, queueOrder)
	return pods
}

// waiter returns a copy of a pod's waiter to decide on, and then applies update, if any, to the original.
func (a *Allocator) waiter(uid types.UID, update func(*waiter)) (before waiter, found bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	w := a.waiters[uid]
	if w == nil {
		return waiter{}, false
	}
	w.forget(func(_ string, at time.Time) bool { return a.clock.Since(at) > wakeWindow })
	before = *w
	before.wokenFor, before.nominatedFor = maps.Clone(w.wokenFor), maps.Clone(w.nominatedFor)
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
	case w == nil && pod.Constraints.Reason != "":
		a.waiters[pod.UID] = newWaiter(pod)
	}
}

// recordRefusal follows a pod that, on the snapshot, fits on none of the nodes that the scheduler offered.
// It returns what last kept the extender from preempting for the pod.
func (a *Allocator) recordRefusal(pod *ledger.Pod, snapshot *ledger.Snapshot, offered, candidates []string) (obstacle string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if pod = a.ledger.Latest(pod); pod == nil || !pod.WantsCards() || pod.Terminating {
		return ""
	}
	w := a.waiters[pod.UID]
	if w == nil {
		w = newWaiter(pod)
		a.waiters[pod.UID] = w
	}
	w.pod, w.refused, w.refusals = pod, true, w.refusals+1
	w.sampled = w.sampled || len(offered) >= smallestSample
	// Room that has appeared since the snapshot may have been offered to the waiters already, without this one.
	w.searchAll = w.searchAll || snapshot.Generation < a.searched
	// The scheduler accepts these nodes, so they are worth another wake once they have room.
	w.forget(func(name string, _ time.Time) bool { return slices.Contains(offered, name) })
	if !pod.Constraints.MayPreempt {
		return ""
	}
	if earliest := a.clock.Now().Add(preemptionDelay); w.candidates == nil && w.preemptAt.Before(earliest) {
		w.preemptAt = earliest
	}
	w.candidates = candidates
	return w.obstacle
}
