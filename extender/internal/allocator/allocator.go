// Package allocator commits placement's decisions to the ledger, and tracks the
// pods that wait for room. Each decision is made on a snapshot, and made again if
// the ledger finds it stale. It has no client: it returns what is to be written.
package allocator

import (
	"cmp"
	"errors"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/clock"

	"github.com/gpuslice/gpuslice/extender/internal/ledger"
	"github.com/gpuslice/gpuslice/extender/internal/placement"
)

const (
	// holdTime outlasts the scheduler's longest backoff, which a woken pod may have to sit out.
	holdTime = 15 * time.Second
	// maxAttempts bounds how often one decision is made. Each repeat means that another commit took the room first.
	maxAttempts = 100
)

// Allocator is safe for concurrent use. The pod watch must go through it, not straight to the ledger.
type Allocator struct {
	ledger    *ledger.Ledger
	evaluator *placement.Evaluator
	clock     clock.PassiveClock

	// mu guards the rest, and is never held during a decision.
	mu      sync.Mutex
	waiters map[types.UID]*waiter
	// searched is the ledger's generation up to which waiters have been offered the freed nodes.
	searched uint64
}

// New returns an Allocator that commits to the given ledger.
func New(l *ledger.Ledger, evaluator *placement.Evaluator, clock clock.PassiveClock) *Allocator {
	return &Allocator{ledger: l, evaluator: evaluator, clock: clock, waiters: map[types.UID]*waiter{}}
}

// SetPod records a pod that the watch shows as added or changed.
func (a *Allocator) SetPod(pod *ledger.Pod) {
	a.observe(pod)
	a.ledger.SetPod(pod)
	a.mu.Lock()
	defer a.mu.Unlock()
	a.updateWaiter(pod)
}

// DeletePod removes a pod that the watch shows as gone.
func (a *Allocator) DeletePod(pod *ledger.Pod) {
	pod.Ended = true
	a.SetPod(pod)
}

// ReplacePods records the list of all pods at one version.
func (a *Allocator) ReplacePods(pods []*ledger.Pod, version ledger.Version) {
	// The packing strategy weighs recent pods more, so it observes the oldest first.
	slices.SortFunc(pods, func(a, b *ledger.Pod) int { return cmp.Compare(a.Version, b.Version) })
	for _, pod := range pods {
		a.observe(pod)
	}
	first := a.ledger.Snapshot().Version == 0
	a.ledger.ReplacePods(pods, version)

	a.mu.Lock()
	defer a.mu.Unlock()
	for _, pod := range pods {
		a.updateWaiter(pod)
	}
	for uid, w := range a.waiters {
		if a.ledger.Latest(w.pod) == nil {
			delete(a.waiters, uid)
		} else if first {
			// Any of these may have been refused by the extender before it restarted.
			w.refused, w.searchAll = true, true
		}
	}
}

func (a *Allocator) observe(pod *ledger.Pod) {
	if pod.Managed && !pod.Ended && a.ledger.Pod(pod.UID) == nil {
		a.evaluator.Observe(pod)
	}
}

// Hold finds an unbound pod's best place among the named nodes, and holds it until
// the pod is bound. If there is none, the pod waits to be nominated.
func (a *Allocator) Hold(pod *ledger.Pod, names []string) (result placement.Result) {
	for range maxAttempts {
		snapshot := a.ledger.Snapshot()
		if result = a.evaluator.Filter(snapshot, pod, names); result.Best == nil {
			a.ledger.ForgetHold(pod.UID)
			a.recordRefusal(pod, snapshot, names, result.PreemptionCandidates)
			return result
		}
		hold, err := a.evaluator.Place(pod, result.Best)
		if err == nil {
			hold.Expires = a.clock.Now().Add(holdTime)
			err = a.ledger.Assume(hold)
		}
		// Any other error leaves the pod without a hold, and bind will report it.
		if !errors.Is(err, ledger.ErrStale) {
			break
		}
	}
	return result
}

// Reserve picks the pod's cards on a node, and keeps them from every other pod.
// The reservation is the right to send one Binding. The pod's hold ends either way.
func (a *Allocator) Reserve(pod *ledger.Pod, node string) (*ledger.Assumption, error) {
	defer a.ledger.ForgetHold(pod.UID)
	for range maxAttempts {
		latest, err := a.ledger.Bindable(pod, node)
		if err != nil {
			return nil, err
		}
		reservation, err := a.evaluator.Place(latest, a.ledger.Snapshot().Node(node))
		if err != nil {
			return nil, err
		}
		reservation.Reserved = true
		if err := a.ledger.Assume(reservation); !errors.Is(err, ledger.ErrStale) {
			return reservation, err
		}
	}
	return nil, ledger.ErrStale
}

// Preempt answers the scheduler's preemption with the victims on each node, and
// ends the pod's hold. It returns no node if the pod fits on one that the scheduler's sample missed.
func (a *Allocator) Preempt(pod *ledger.Pod, proposed placement.Victims) placement.Victims {
	if pod.Constraints.Invalid != "" {
		return placement.Victims{}
	}
	if !pod.WantsCards() {
		return proposed
	}
	a.ledger.ForgetHold(pod.UID)
	snapshot := a.ledger.Snapshot()
	if w, found := a.waiter(pod.UID, nil); found && w.searchAll && w.findNode(a.evaluator, snapshot, snapshot.Names) != nil {
		return placement.Victims{}
	}
	selected := a.evaluator.SelectVictims(snapshot, pod, proposed)
	if len(selected) > 0 {
		// The scheduler will evict for the pod, so the extender must not.
		a.waiter(pod.UID, func(w *waiter) { w.candidates = nil })
	}
	return selected
}
