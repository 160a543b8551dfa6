package placement

import (
	"cmp"
	"math"
	"slices"

	extenderv1 "k8s.io/kube-scheduler/extender/v1"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/extender/internal/ledger"
)

// Victims holds the pods that must leave each node, by its name.
type Victims = map[string]*extenderv1.MetaVictims

// SelectVictims takes the victims that the scheduler picked on each node, by the
// node's totals, and returns those that make room for a share pod on its cards.
// It leaves out a node on which none would.
func (e *Evaluator) SelectVictims(s *ledger.Snapshot, pod *ledger.Pod, proposed Victims) Victims {
	selected := Victims{}
	for name, proposal := range proposed {
		n := s.Node(name)
		plan, found := preemptor{e, s, pod}.plan(n, proposal.Pods)
		if !found {
			continue
		}
		// Proposed victims that the watch has yet to show stay victims.
		victims := slices.DeleteFunc(slices.Clone(proposal.Pods), func(victim *extenderv1.MetaPod) bool {
			return slices.ContainsFunc(n.Pods, func(p *ledger.Pod) bool { return string(p.UID) == victim.UID })
		})
		for _, victim := range plan.victims {
			victims = append(victims, &extenderv1.MetaPod{UID: string(victim.UID)})
			// The ledger keeps no labels of a pod without a share, so the scheduler's count stands.
			if len(victim.Booked) == 0 {
				plan.violations = max(plan.violations, proposal.NumPDBViolations)
			}
		}
		selected[name] = &extenderv1.MetaVictims{Pods: victims, NumPDBViolations: plan.violations}
		if len(victims) == 0 {
			// The pod fits by the ledger and not by the scheduler, which must know of another obstacle.
			selected[name] = proposal
		}
	}
	return selected
}

// FindVictims picks a node and its victims among Filter's preemption candidates.
// Their totals have room for the pod, so the scheduler sees no reason to preempt
// there. The node is nil if no eviction would help, or none is needed.
func (e *Evaluator) FindVictims(s *ledger.Snapshot, pod *ledger.Pod, candidates []string) (node *ledger.NodeInfo, victims []*ledger.Pod) {
	var best plan
	// If victims are already leaving the nominated node, it costs nothing and wins.
	nominated := pod.Constraints.NominatedNode
	for _, name := range append([]string{nominated}, candidates...) {
		p, found := preemptor{e, s, pod}.plan(s.Node(name), nil)
		if found && (p.count == 0 || slices.Contains(candidates, name)) && (node == nil || p.compare(best) < 0) {
			best, node = p, s.Node(name)
		}
	}
	if len(best.victims) == 0 || best.count == 0 && node.Name == nominated {
		return nil, nil
	}
	return node, best.victims
}

func canPreempt(pod, victim *ledger.Pod) bool {
	return len(victim.Booked) > 0 && victim.Priority < pod.Priority
}

// preemptor searches a snapshot for one pod's victims.
type preemptor struct {
	evaluator *Evaluator
	snapshot  *ledger.Snapshot
	pod       *ledger.Pod
}

// plan is one way to make room on a node. Its costs leave out victims that are terminating anyway.
type plan struct {
	victims         []*ledger.Pod
	violations      int64
	count           int
	highestPriority int32
}

func (p plan) compare(q plan) int {
	return cmp.Or(cmp.Compare(p.violations, q.violations), cmp.Compare(p.count, q.count), cmp.Compare(p.highestPriority, q.highestPriority))
}

// plan returns the cheapest way that it finds to make room on a node.
func (pr preemptor) plan(n *ledger.NodeInfo, proposed []*extenderv1.MetaPod) (best plan, found bool) {
	if n.Unavailable() != "" {
		return plan{}, false
	}
	// A proposed victim is required if it may block the pod by something that the ledger does not track.
	var required, optional []*ledger.Pod
	for _, p := range n.Pods {
		switch {
		case !slices.ContainsFunc(proposed, func(victim *extenderv1.MetaPod) bool { return victim.UID == string(p.UID) }):
		case len(p.Booked) == 0 || p.AntiAffinity || pr.pod.Constraints.Untracked:
			required = append(required, p)
		default:
			optional = append(optional, p)
		}
	}
	fitsWithout := func(victims []*ledger.Pod) bool {
		e, demand := pr.evaluator, pr.pod.Demand
		e.mu.Lock()
		defer e.mu.Unlock()
		view := e.view(pr.pod, n, slices.Concat(required, victims))
		return !e.placer(pr.pod).Check(demand, view).Refused() && (len(proposed) == 0 || view.Hosts(demand))
	}

	// Each card is cleared first in turn, then the cheapest others until the pod
	// fits. The scheduler's own victims come last, for the CPU and memory they free.
	groups := pr.victimsByCard(n, required)
	for _, first := range groups {
		victims, fits := gather(slices.Concat([][]*ledger.Pod{first}, groups, [][]*ledger.Pod{optional}), fitsWithout)
		if !fits {
			return plan{}, false
		}
		if p := pr.cost(slices.Concat(required, pr.reprieve(victims, fitsWithout))); !found || p.compare(best) < 0 {
			best, found = p, true
		}
	}
	return best, found
}

// gather takes groups of victims in order until they are enough.
func gather(groups [][]*ledger.Pod, enough func([]*ledger.Pod) bool) (victims []*ledger.Pod, found bool) {
	for _, group := range groups {
		added := slices.DeleteFunc(slices.Clone(group), func(p *ledger.Pod) bool { return slices.Contains(victims, p) })
		if victims = append(victims, added...); enough(victims) {
			return victims, true
		}
	}
	return nil, false
}

// victimsByCard returns the pods that can be preempted from each card, the cheapest card first.
func (pr preemptor) victimsByCard(n *ledger.NodeInfo, except []*ledger.Pod) (groups [][]*ledger.Pod) {
	var plans []plan
	for _, card := range n.Inventory.Cards {
		plans = append(plans, pr.cost(slices.DeleteFunc(slices.Clone(n.Pods), func(p *ledger.Pod) bool {
			onCard := slices.ContainsFunc(p.Booked, func(g share.Grant) bool { return g.UUID == card.UUID })
			return !onCard || !canPreempt(pr.pod, p) || slices.Contains(except, p)
		})))
	}
	for _, p := range slices.SortedStableFunc(slices.Values(plans), plan.compare) {
		groups = append(groups, p.victims)
	}
	return groups
}

// reprieve spares each victim whose room is not needed. It tries those under an
// exhausted budget first, then the small ones, since sparing those leaves the fewest victims.
func (pr preemptor) reprieve(victims []*ledger.Pod, fitsWithout func([]*ledger.Pod) bool) []*ledger.Pod {
	costs := make(map[*ledger.Pod]plan, len(victims))
	for _, p := range victims {
		costs[p] = pr.cost([]*ledger.Pod{p})
	}
	order := slices.SortedFunc(slices.Values(victims), func(a, b *ledger.Pod) int {
		return cmp.Or(
			cmp.Compare(costs[b].violations, costs[a].violations),
			cmp.Compare(costs[b].count, costs[a].count),
			cmp.Compare(bookedMiB(a), bookedMiB(b)),
			cmp.Compare(b.Priority, a.Priority),
			cmp.Compare(a.UID, b.UID),
		)
	})
	for _, spared := range order {
		if rest := slices.DeleteFunc(slices.Clone(victims), spared.Is); fitsWithout(rest) {
			victims = rest
		}
	}
	return victims
}

func (pr preemptor) cost(victims []*ledger.Pod) plan {
	running := slices.DeleteFunc(slices.Clone(victims), func(victim *ledger.Pod) bool { return victim.Terminating })
	p := plan{victims: victims, violations: pr.snapshot.Violations(running), count: len(running), highestPriority: math.MinInt32}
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
