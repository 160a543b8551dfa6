// Package allocator commits placement's decisions to the ledger, and tracks the
// pods that wait for room. Each decision is made on a snapshot, and made again if
// the ledger finds it stale. It has no client: it returns what is to be written.
package allocator

import (
	"cmp"
	"errors"
	"math"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/clock"

	"github.com/gpuslice/gpuslice/extender/internal/ledger"
	"github.com/gpuslice/gpuslice/extender/internal/pack"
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
	// spared holds when the eviction of each pod was refused.
	spared map[types.UID]time.Time
	// limits holds those of each namespace, as the waiters were last offered them.
	limits map[string][]pack.Limit
}

// New returns an Allocator that commits to the given ledger.
func New(l *ledger.Ledger, evaluator *placement.Evaluator, clock clock.PassiveClock) *Allocator {
	return &Allocator{ledger: l, evaluator: evaluator, clock: clock, waiters: map[types.UID]*waiter{}, spared: map[types.UID]time.Time{}}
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
	lowest := int32(math.MaxInt32)
	for _, pod := range pods {
		if a.observe(pod); len(pod.Booked) > 0 {
			lowest = min(lowest, pod.Priority)
		}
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
			// Any of these may have been refused by the extender before it restarted, and been about to preempt.
			w.refused, w.searchAll = true, true
			w.retry = w.pod.Constraints.MayPreempt && w.pod.Priority > lowest
			if !w.pod.Constraints.MayPreempt {
				// Such a pod's nomination is a wake, which the scheduler never clears.
				w.nominated = w.pod.Constraints.NominatedNode
			}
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
		pod = a.withinQuota(snapshot, pod)
		if result = a.evaluator.Filter(snapshot, pod, names); result.Best == nil {
			// A preemptor is refused until its victims have left, and keeps its room meanwhile.
			if hold := a.ledger.Assumed(pod.UID); hold != nil && len(hold.Victims) == 0 {
				a.ledger.ForgetHold(pod.UID)
			}
			if obstacle := a.recordRefusal(pod, snapshot, names, result.PreemptionCandidates); obstacle != "" {
				for _, name := range result.PreemptionCandidates {
					result.Refusals[name] += " and " + obstacle
				}
			}
			return result
		}
		// Any other failure leaves the pod without a hold, and bind will report it.
		if hold := a.newHold(pod, result.Best, nil); hold == nil || !errors.Is(a.ledger.Assume(hold), ledger.ErrStale) {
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
		snapshot := a.ledger.Snapshot()
		reservation, err := a.evaluator.Place(within(latest, snapshot.Limits(latest.Namespace, latest)), snapshot.Node(node))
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

// newHold returns a pod's place on a node from which the victims have left, or nil if it has none. The node may be nil.
func (a *Allocator) newHold(pod *ledger.Pod, n *ledger.NodeInfo, victims []*ledger.Pod) *ledger.Assumption {
	if n == nil {
		return nil
	}
	hold, err := a.evaluator.Place(pod, n, victims...)
	if err != nil {
		return nil
	}
	hold.Expires = a.clock.Now().Add(holdTime)
	return hold
}
