package allocator

import (
	"maps"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	extenderv1 "k8s.io/kube-scheduler/extender/v1"

	"github.com/gpuslice/gpuslice/extender/internal/ledger"
	"github.com/gpuslice/gpuslice/extender/internal/placement"
)

// spareTime is how long a pod that could not be evicted is not chosen again.
const spareTime = time.Minute

// Preempt answers the scheduler's preemption. For a share pod it returns one node, and the hold that
// keeps the room there, or neither if no eviction would let the pod run or none is needed.
func (a *Allocator) Preempt(pod *ledger.Pod, proposed placement.Victims) (placement.Victims, *ledger.Assumption) {
	if pod.Constraints.Invalid != "" {
		return placement.Victims{}, nil
	}
	if !pod.WantsCards() {
		return proposed, nil
	}
	snapshot := a.ledger.Snapshot()
	if pod = a.withinQuota(snapshot, pod); a.roomIsComing(snapshot, pod) {
		return placement.Victims{}, nil
	}
	plan := a.evaluator.FindVictims(snapshot, pod, proposed, a.sparedPods())
	hold := a.newHold(pod, plan.Node, plan.Victims)
	if hold == nil || a.ledger.Assume(hold) != nil {
		a.ledger.ForgetHold(pod.UID)
		// The scheduler leaves the pod's nomination standing, though it has no use for it.
		a.waiter(pod.UID, func(w *waiter) { w.nominated = pod.Constraints.NominatedNode })
		return placement.Victims{}, nil
	}
	// The scheduler will evict for the pod, so the extender must not.
	a.waiter(pod.UID, func(w *waiter) { w.candidates, w.nominated = nil, "" })

	// Proposed victims that the watch does not show stay victims.
	victims := slices.DeleteFunc(slices.Clone(proposed[hold.Node].Pods), func(victim *extenderv1.MetaPod) bool {
		is := func(p *ledger.Pod) bool { return string(p.UID) == victim.UID }
		return slices.ContainsFunc(plan.Node.Pods, is) || slices.ContainsFunc(plan.Victims, is)
	})
	for _, victim := range plan.Victims {
		victims = append(victims, &extenderv1.MetaPod{UID: string(victim.UID)})
	}
	return placement.Victims{hold.Node: {Pods: victims, NumPDBViolations: plan.Violations}}, hold
}

// roomIsComing reports whether a pod will get a place with no further eviction: the extender has just found it a
// node or is evicting for it, pods are leaving a node that it can use, or it fits outside the scheduler's sample.
func (a *Allocator) roomIsComing(s *ledger.Snapshot, pod *ledger.Pod) bool {
	w, _ := a.waiter(pod.UID, nil)
	wakeIsPending := w.nominated != "" && w.nominated != pod.Constraints.NominatedNode && a.ledger.Assumed(pod.UID) != nil
	return wakeIsPending || a.clock.Now().Before(w.evictingUntil) ||
		a.evaluator.Draining(s, pod, append([]string{pod.Constraints.NominatedNode}, w.candidates...)...) ||
		w.sampled && w.nominatedFor.findNode(a.evaluator, s, pod, s.Names) != nil
}

// propose returns the first step of the extender's own preemption: a wake for the victims' node,
// which makes the scheduler try the pod there. With no plan it returns what stands in the way.
func (a *Allocator) propose(w waiter, s *ledger.Snapshot) (n Nomination, obstacle string) {
	candidates := placement.Victims{}
	for _, name := range w.candidates {
		candidates[name] = &extenderv1.MetaVictims{}
	}
	plan := a.evaluator.FindVictims(s, w.pod, candidates, a.sparedPods())
	if hold := a.newHold(w.pod, plan.Node, plan.Victims); hold != nil {
		return Nomination{Kind: Wake, Pod: w.pod, Node: hold.Node, Hold: hold}, ""
	}
	return Nomination{}, plan.Obstacle
}

// Confirm takes the nodes that the scheduler has just offered for a pod, and returns the second step
// of the extender's own preemption: the evictions. They are due only when the scheduler offers the
// node that was proposed, and so has found that the pod meets all of its constraints there.
func (a *Allocator) Confirm(pod *ledger.Pod, offered []string) (Nomination, bool) {
	hold := a.ledger.Assumed(pod.UID)
	if hold == nil || len(hold.Victims) == 0 || hold.Node != pod.Constraints.NominatedNode {
		return Nomination{}, false
	}
	if w, _ := a.waiter(pod.UID, func(w *waiter) { w.proposal = nil }); w.proposal != hold {
		return Nomination{}, false
	}
	snapshot := a.ledger.Snapshot()
	var confirmed *ledger.Assumption
	if victims, valid := a.evaluator.Recheck(snapshot, hold); valid && slices.Contains(offered, hold.Node) {
		confirmed = a.newHold(a.withinQuota(snapshot, pod), snapshot.Node(hold.Node), victims)
	}
	if confirmed == nil || a.ledger.Assume(confirmed) != nil {
		a.ledger.Forget(hold)
		return Nomination{}, false
	}
	until := a.clock.Now().Add(preemptionBackoff)
	a.waiter(pod.UID, func(w *waiter) { w.nominated, w.evictingUntil, w.preemptAt = "", until, until })
	return Nomination{Kind: Preempt, Pod: pod, Node: hold.Node, Hold: confirmed}, true
}

// Spare keeps a pod that the API server will not evict from being chosen as a victim, for a while.
func (a *Allocator) Spare(victim *ledger.Pod) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.spared[victim.UID] = a.clock.Now()
}

func (a *Allocator) sparedPods() sets.Set[types.UID] {
	a.mu.Lock()
	defer a.mu.Unlock()
	maps.DeleteFunc(a.spared, func(_ types.UID, at time.Time) bool { return a.clock.Since(at) > spareTime })
	return sets.KeySet(a.spared)
}
