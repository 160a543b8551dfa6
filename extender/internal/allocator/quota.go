package allocator

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/extender/internal/ledger"
	"github.com/gpuslice/gpuslice/extender/internal/pack"
)

// within returns a copy of an unbound pod that placement keeps within the limits.
func within(pod *ledger.Pod, limits []pack.Limit) *ledger.Pod {
	demand := pod.Demand.Within(limits)
	if demand == pod.Demand {
		return pod
	}
	bounded := *pod
	bounded.Demand = demand
	return &bounded
}

// withinQuota is within, for the limits that a pod has in its turn.
func (a *Allocator) withinQuota(s *ledger.Snapshot, pod *ledger.Pod) *ledger.Pod {
	return within(pod, a.limitsInTurn(s, pod))
}

// limitsInTurn returns a pod's limits, less what is kept for the waiters that go before it.
func (a *Allocator) limitsInTurn(s *ledger.Snapshot, pod *ledger.Pod) []pack.Limit {
	limits := s.Limits(pod.Namespace, pod)
	if !pod.WantsCards() {
		return nil
	}
	return a.lessWaiters(s, pod, limits)
}

func (a *Allocator) lessWaiters(s *ledger.Snapshot, pod *ledger.Pod, limits []pack.Limit) []pack.Limit {
	if limits == nil {
		return nil
	}
	kinds := s.Kinds()
	for _, other := range a.waitersBefore(pod) {
		if a.ledger.Assumed(other.UID) == nil {
			other.Demand.Claim(limits, kinds)
		}
	}
	return limits
}

// waitersBefore returns the pods of a pod's namespace that have the first right to its quota. A nominated
// pod's victims must not have left for nothing. And the scheduler retries the pods
// that are past a quota in no order, so one of low priority would overtake the others.
func (a *Allocator) waitersBefore(pod *ledger.Pod) (pods []*ledger.Pod) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, w := range a.waiters {
		other := w.pod
		if other.Namespace != pod.Namespace || other.Priority < pod.Priority || other.Is(pod) {
			continue
		}
		nominated := other.Constraints.NominatedNode != ""
		// A pod that the scheduler has refused by itself since may never come back for its turn.
		retried := w.pastQuota && other.Constraints.Reason == corev1.PodReasonSchedulerError
		if other.Priority > pod.Priority && (nominated || retried) || nominated && pod.Constraints.NominatedNode == "" {
			pods = append(pods, other)
		}
	}
	slices.SortFunc(pods, queueOrder)
	return pods
}

// PastQuota returns the limit that keeps a pod off every kind of card, or nil.
// Such a pod loses its hold, and no node or victim is sought for it.
func (a *Allocator) PastQuota(pod *ledger.Pod) (excess *pack.Excess) {
	if !pod.WantsCards() || pod.Constraints.Invalid != "" {
		return nil
	}
	s := a.ledger.Snapshot()
	if limits := a.limitsInTurn(s, pod); limits != nil {
		if excess = pod.Demand.Claim(limits, s.Kinds()); excess == nil {
			excess = a.yield(s, pod)
		}
	}
	if excess != nil {
		a.ledger.ForgetHold(pod.UID)
		a.recordRefusal(pod, s, nil, nil)
	}
	a.waiter(pod.UID, func(w *waiter) {
		if w.pastQuota = excess != nil; w.pastQuota {
			w.refused, w.sampled, w.searchAll, w.candidates = false, false, false, nil
		}
	})
	return excess
}

// yield refuses, for one try, a pod that is hidden from autoscalers and would take the quota of those ahead of it. A new node
// was bought for those, and an autoscaler that saw them still waiting would buy another. They may wait for something else, so
// the pod's next try is not refused.
func (a *Allocator) yield(s *ledger.Snapshot, pod *ledger.Pod) *pack.Excess {
	if pod.Constraints.Reason != share.ReasonOverQuota {
		return nil
	}
	for _, v := range a.Verdicts(s) {
		if v.Pod.Is(pod) && v.Excess != nil && !v.yielding {
			a.waiter(pod.UID, func(w *waiter) { w.yieldingUntil = a.clock.Now().Add(holdTime) })
			return v.Excess
		}
	}
	return nil
}

// Verdict says whether a waiting pod is past a quota, by what its namespace's bound pods hold and
// the pods ahead of it wait for. Holds don't count, so that every replica comes to the same.
type Verdict struct {
	Pod *ledger.Pod
	// Excess is nil for a pod that is within its quotas.
	Excess *pack.Excess
	// yielding marks a pod that is to be hidden again, before its next try can make it Unschedulable.
	yielding bool
}

// Outdated reports whether the pod's PodScheduled condition contradicts the verdict.
func (v Verdict) Outdated() bool {
	reason := v.Pod.Constraints.Reason
	if v.Excess != nil {
		return reason == corev1.PodReasonUnschedulable || v.yielding && reason == corev1.PodReasonSchedulerError
	}
	return reason == share.ReasonOverQuota
}

// Verdicts is the verdict on each waiting pod that has a quota, or had one.
type Verdicts []Verdict

// Waiting counts the pods that wait for each quota.
func (v Verdicts) Waiting() map[types.NamespacedName]int32 {
	counts := map[types.NamespacedName]int32{}
	for _, verdict := range v {
		if verdict.Excess != nil {
			counts[types.NamespacedName{Namespace: verdict.Pod.Namespace, Name: verdict.Excess.Quota}]++
		}
	}
	return counts
}

// Verdicts judges the waiting pods on a snapshot. Together, those that it finds within a quota would not pass it.
func (a *Allocator) Verdicts(s *ledger.Snapshot) (verdicts Verdicts) {
	a.mu.Lock()
	for _, w := range a.waiters {
		if c := w.pod.Constraints; c.Invalid == "" && (s.Account(w.pod.Namespace) != nil || c.Reason == share.ReasonOverQuota) {
			verdicts = append(verdicts, Verdict{Pod: w.pod, yielding: a.clock.Now().Before(w.yieldingUntil)})
		}
	}
	a.mu.Unlock()
	slices.SortFunc(verdicts, func(v, w Verdict) int { return queueOrder(v.Pod, w.Pod) })
	kinds, limits := s.Kinds(), map[string][]pack.Limit{}
	for namespace, account := range s.Accounts {
		limits[namespace] = account.Limits()
	}
	for i, v := range verdicts {
		verdicts[i].Excess = v.Pod.Demand.Claim(limits[v.Pod.Namespace], kinds)
	}
	return verdicts
}

// noteEasedQuotas has all nodes searched for the refused pods whose quota has gained room since
// the last call. They may now fit on a node where nothing has changed. The caller holds mu.
func (a *Allocator) noteEasedQuotas(s *ledger.Snapshot) {
	before, eased := a.limits, map[string]bool{}
	a.limits = map[string][]pack.Limit{}
	for namespace := range s.Accounts {
		a.limits[namespace] = s.Limits(namespace, nil)
	}
	for namespace, limits := range before {
		eased[namespace] = slices.ContainsFunc(limits, func(old pack.Limit) bool {
			return !slices.ContainsFunc(a.limits[namespace], func(now pack.Limit) bool {
				return now.Quota == old.Quota && now.Model == old.Model && now.Left() <= old.Left()
			})
		})
	}
	for _, w := range a.waiters {
		// A pod may have been refused for a hold that came and went between two calls.
		refusedSince := w.refusals != w.refusalsNoted && s.Account(w.pod.Namespace) != nil
		w.searchAll = w.searchAll || w.refused && (eased[w.pod.Namespace] || refusedSince)
		w.refusalsNoted = w.refusals
	}
}
