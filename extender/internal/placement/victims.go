package placement

import (
	"cmp"
	"math"
	"slices"

	extenderv1 "k8s.io/kube-scheduler/extender/v1"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/extender/internal/ledger"
)

// nodeSearch looks for one pod's victims on one node.
type nodeSearch struct {
	*preemptor
	node *ledger.NodeInfo
	// required and optional are the scheduler's victims. One is required if it may
	// block the pod by something that the ledger does not track.
	required, optional []*ledger.Pod
}

func (pr *preemptor) on(n *ledger.NodeInfo, proposed []*extenderv1.MetaPod) nodeSearch {
	s := nodeSearch{preemptor: pr, node: n}
	pods := slices.Clone(n.Pods)
	for _, a := range n.Assumed {
		pods = append(pods, a.Pod)
	}
	for _, p := range pods {
		switch {
		case !slices.ContainsFunc(proposed, func(victim *extenderv1.MetaPod) bool { return victim.UID == string(p.UID) }):
		case len(p.Booked) == 0 || p.AntiAffinity || pr.pod.Constraints.Untracked:
			s.required = append(s.required, p)
		default:
			s.optional = append(s.optional, p)
		}
	}
	return s
}

// fitsWithout reports whether the node's cards and totals have room once these victims and the required ones have left.
func (s nodeSearch) fitsWithout(victims []*ledger.Pod) bool {
	absent := slices.Concat(s.required, victims, s.node.Outranked(s.pod))
	if s.work += len(s.node.Pods) + len(absent); !s.node.HasTotalsFor(s.pod, absent) {
		return false
	}
	e := s.evaluator
	e.mu.Lock()
	defer e.mu.Unlock()
	steps := e.packer.Steps() + e.spreader.Steps()
	refusal := e.placer(s.pod).Check(s.pod.Demand, e.view(s.pod, s.node, absent))
	s.work += e.packer.Steps() + e.spreader.Steps() - steps
	return !refusal.Refused()
}

// plan returns the cheapest way that it finds to make room without evicting a protected pod.
func (s nodeSearch) plan(protected func(*ledger.Pod) bool) (best Plan) {
	if slices.ContainsFunc(s.required, protected) {
		return Plan{}
	}
	// Each card is cleared first in turn, then the cheapest others until the pod
	// fits. The scheduler's own victims come last, for the CPU and memory they free.
	groups := s.victimsByCard(protected)
	all := append(slices.Clone(groups), slices.DeleteFunc(slices.Clone(s.optional), protected))
	if !s.fitsWithout(slices.Concat(all...)) {
		return Plan{}
	}
	for _, first := range groups {
		victims := gather(slices.Concat([][]*ledger.Pod{first}, all), s.fitsWithout)
		if p := s.cost(slices.Concat(s.required, s.reprieve(victims))); p.beats(best) {
			best = p
		}
		if s.work > searchBudget {
			break
		}
	}
	return best
}

// gather takes groups of victims in order until they are enough.
func gather(groups [][]*ledger.Pod, enough func([]*ledger.Pod) bool) (victims []*ledger.Pod) {
	for _, group := range groups {
		added := slices.DeleteFunc(slices.Clone(group), func(p *ledger.Pod) bool { return slices.Contains(victims, p) })
		if victims = append(victims, added...); enough(victims) {
			break
		}
	}
	return victims
}

// victimsByCard returns the pods that can be preempted from each card, the cheapest card first.
func (s nodeSearch) victimsByCard(protected func(*ledger.Pod) bool) (groups [][]*ledger.Pod) {
	var plans []Plan
	for _, card := range s.node.Inventory.Cards {
		plans = append(plans, s.cost(slices.DeleteFunc(slices.Clone(s.node.Pods), func(p *ledger.Pod) bool {
			onCard := slices.ContainsFunc(p.Booked, func(g share.Grant) bool { return g.UUID == card.UUID })
			return !onCard || !canPreempt(s.pod, p) || protected(p) || slices.Contains(s.required, p)
		})))
	}
	for _, p := range slices.SortedStableFunc(slices.Values(plans), Plan.compare) {
		groups = append(groups, p.Victims)
	}
	return groups
}

// reprieve spares each victim whose room is not needed. It tries those under an
// exhausted budget first, then the small ones, since sparing those leaves the fewest victims.
func (s nodeSearch) reprieve(victims []*ledger.Pod) []*ledger.Pod {
	costs := make(map[*ledger.Pod]Plan, len(victims))
	for _, p := range victims {
		costs[p] = s.cost([]*ledger.Pod{p})
	}
	order := slices.SortedFunc(slices.Values(victims), func(a, b *ledger.Pod) int {
		return cmp.Or(
			cmp.Compare(costs[b].Violations, costs[a].Violations),
			cmp.Compare(costs[b].count, costs[a].count),
			cmp.Compare(bookedMiB(a), bookedMiB(b)),
			cmp.Compare(b.Priority, a.Priority),
			cmp.Compare(a.UID, b.UID),
		)
	})
	for _, spared := range order {
		if rest := slices.DeleteFunc(slices.Clone(victims), spared.Is); s.fitsWithout(rest) {
			victims = rest
		}
	}
	return victims
}

func (s nodeSearch) cost(victims []*ledger.Pod) Plan {
	running := slices.DeleteFunc(slices.Clone(victims), func(victim *ledger.Pod) bool { return victim.Terminating })
	p := Plan{Node: s.node, Victims: victims, Violations: s.snapshot.Violations(running), count: len(running), highestPriority: math.MinInt32}
	for _, victim := range running {
		p.highestPriority = max(p.highestPriority, victim.Priority)
	}
	return p
}

func bookedMiB(pod *ledger.Pod) (total int64) {
	for _, g := range pod.Booked {
		total += g.MemoryMiB
	}
	return total
}
