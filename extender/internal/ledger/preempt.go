package ledger

import (
	"cmp"
	"maps"
	"math"
	"slices"

	"k8s.io/apimachinery/pkg/types"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/extender/internal/pack"
)

// preemptionCandidates bounds the nodes on which the ledger looks for victims
// of its own accord. The scheduler's bound is the same.
const preemptionCandidates = 100

// Victims are the pods that must leave one node.
type Victims struct {
	Pods []types.UID
	// Violations counts those whose leaving breaks a disruption budget.
	Violations int64
}

// Correct takes the victims that the scheduler picked on each node, by the
// node's totals, and returns those that make room on its cards. A node on which
// none would is left out, and so is every node if the pod fits somewhere as it is.
func (l *Ledger) Correct(pod *Pod, proposed map[string]Victims) map[string]Victims {
	if pod.wish.fault != "" {
		return nil
	}
	if !pod.Shares() {
		return proposed
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.liftHold(pod.UID)
	w := l.waiters[pod.UID]
	if w != nil && w.unsearched && l.search(w, maps.Keys(l.nodes)) != nil {
		return nil
	}
	corrected := map[string]Victims{}
	for name, proposal := range proposed {
		n := l.page(name)
		plan, found := l.plan(pod, n, proposal.Pods)
		if !found {
			continue
		}
		// The scheduler knows of pods that the watch has yet to show, and their leaving is its call.
		uids := slices.DeleteFunc(slices.Clone(proposal.Pods), func(uid types.UID) bool {
			return slices.ContainsFunc(n.pods, func(p *Pod) bool { return p.UID == uid })
		})
		for _, victim := range plan.victims {
			uids = append(uids, victim.UID)
		}
		if len(uids) == 0 {
			// It fits by the ledger and not by the scheduler, which therefore knows better.
			corrected[name] = proposal
			continue
		}
		// The labels of victims without a share are not kept, so their budgets are the scheduler's count.
		if slices.ContainsFunc(plan.victims, func(p *Pod) bool { return len(p.booked) == 0 }) {
			plan.violations = max(plan.violations, proposal.Violations)
		}
		corrected[name] = Victims{Pods: uids, Violations: plan.violations}
	}
	if w != nil && len(corrected) > 0 {
		w.crowded = nil
	}
	return corrected
}

// preemptAmong makes room on one of the nodes whose totals hold the pod while
// their cards don't. The scheduler sees no reason to preempt there.
func (l *Ledger) preemptAmong(pod *Pod, names []string) (Call, bool) {
	var best plan
	var where *node
	// While room is being made for the pod, that node costs nothing and wins.
	for _, name := range append([]string{pod.wish.nominated}, names...) {
		n := l.page(name)
		p, found := l.plan(pod, n, nil)
		if found && (p.count == 0 || slices.Contains(names, name)) && (where == nil || p.compare(best) < 0) {
			best, where = p, n
		}
	}
	if where == nil || len(best.victims) == 0 || best.count == 0 && where.name == pod.wish.nominated {
		return Call{}, false
	}
	call := Call{Pod: pod.Ref, Kind: Preempt, Node: where.name}
	for _, victim := range best.victims {
		call.Victims = append(call.Victims, victim.Ref)
	}
	l.hold(pod, where, l.viewWithout(pod, where, best.victims))
	return call, true
}

// yieldsTo reports whether the pod could displace a share on the node.
func (n *node) yieldsTo(pod *Pod) bool {
	return slices.ContainsFunc(n.pods, pod.displaces)
}

func (p *Pod) displaces(other *Pod) bool { return len(other.booked) > 0 && other.priority < p.priority }

// plan is one way to make room on a node. Its costs leave out victims that are leaving anyway.
type plan struct {
	victims    []*Pod
	violations int64
	count      int
	highest    int32
}

func (p plan) compare(q plan) int {
	return cmp.Or(cmp.Compare(p.violations, q.violations), cmp.Compare(p.count, q.count), cmp.Compare(p.highest, q.highest))
}

// plan returns the cheapest way that it finds to make room for the pod on a node.
func (l *Ledger) plan(pod *Pod, n *node, proposed []types.UID) (best plan, found bool) {
	if n.closed() != "" {
		return plan{}, false
	}
	// A proposed victim is fixed if it may stand in the way by more than the ledger counts.
	var fixed, optional []*Pod
	for _, p := range n.pods {
		switch {
		case !slices.Contains(proposed, p.UID):
		case len(p.booked) == 0 || p.repels || pod.wish.particular:
			fixed = append(fixed, p)
		default:
			optional = append(optional, p)
		}
	}
	fitsWithout := func(victims []*Pod) bool {
		view := l.viewWithout(pod, n, slices.Concat(fixed, victims))
		return !l.placer(pod).Check(pod.demand, view).Refused() && (len(proposed) == 0 || view.Hosts(pod.demand))
	}

	// Each card is cleared first in turn, then the cheapest others until the pod
	// fits. The scheduler's own victims come last, for the CPU and memory they free.
	groups := l.tenants(pod, n, fixed)
	for _, first := range groups {
		victims, fits := gather(slices.Concat([][]*Pod{first}, groups, [][]*Pod{optional}), fitsWithout)
		if !fits {
			return plan{}, false
		}
		if p := l.price(slices.Concat(fixed, l.reprieve(victims, fitsWithout))); !found || p.compare(best) < 0 {
			best, found = p, true
		}
	}
	return best, found
}

// gather takes groups of victims in order until they are enough.
func gather(groups [][]*Pod, enough func([]*Pod) bool) (victims []*Pod, found bool) {
	for _, group := range groups {
		for _, p := range group {
			if !slices.Contains(victims, p) {
				victims = append(victims, p)
			}
		}
		if enough(victims) {
			return victims, true
		}
	}
	return nil, false
}

// tenants returns the pods that the pod can displace from each card, the cheapest card first.
func (l *Ledger) tenants(pod *Pod, n *node, except []*Pod) [][]*Pod {
	plans := make([]plan, len(n.inventory.cards))
	for i, card := range n.inventory.cards {
		var pods []*Pod
		for _, p := range n.pods {
			onCard := slices.ContainsFunc(p.booked, func(g share.Grant) bool { return g.UUID == card.UUID })
			if onCard && pod.displaces(p) && !slices.Contains(except, p) {
				pods = append(pods, p)
			}
		}
		plans[i] = l.price(pods)
	}
	slices.SortStableFunc(plans, plan.compare)
	tenants := make([][]*Pod, len(plans))
	for i, p := range plans {
		tenants[i] = p.victims
	}
	return tenants
}

// reprieve spares each victim whose place is not needed: first those under a
// spent budget, then the small ones, as sparing those leaves the fewest.
func (l *Ledger) reprieve(victims []*Pod, fitsWithout func([]*Pod) bool) []*Pod {
	costs := make(map[*Pod]plan, len(victims))
	for _, p := range victims {
		costs[p] = l.price([]*Pod{p})
	}
	order := slices.SortedFunc(slices.Values(victims), func(a, b *Pod) int {
		return cmp.Or(
			cmp.Compare(costs[b].violations, costs[a].violations),
			cmp.Compare(costs[b].count, costs[a].count),
			cmp.Compare(a.bookedMiB(), b.bookedMiB()),
			cmp.Compare(b.priority, a.priority),
			cmp.Compare(a.UID, b.UID),
		)
	})
	for _, spared := range order {
		rest := slices.DeleteFunc(slices.Clone(victims), func(p *Pod) bool { return p == spared })
		if fitsWithout(rest) {
			victims = rest
		}
	}
	return victims
}

func (l *Ledger) price(victims []*Pod) plan {
	p := plan{victims: victims, highest: math.MinInt32}
	staying := slices.DeleteFunc(slices.Clone(victims), func(victim *Pod) bool { return victim.leaving })
	for _, victim := range staying {
		p.highest = max(p.highest, victim.priority)
	}
	p.count, p.violations = len(staying), l.violations(staying)
	return p
}

func (l *Ledger) viewWithout(pod *Pod, n *node, victims []*Pod) *pack.Node {
	return l.yieldToNominees(pod, n, n.without(func(p *Pod) bool { return slices.Contains(victims, p) }))
}

func (p *Pod) bookedMiB() (total int64) {
	for _, g := range p.booked {
		total += g.MemoryMiB
	}
	return total
}
