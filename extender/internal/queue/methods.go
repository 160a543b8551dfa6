package queue

import (
	"cmp"
	"slices"
	"time"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/extender/internal/disruption"
	"github.com/gpuslice/gpuslice/extender/internal/ledger"
	"github.com/gpuslice/gpuslice/extender/internal/pack"
	"github.com/gpuslice/gpuslice/extender/internal/placement"
	"github.com/gpuslice/gpuslice/extender/internal/quota"
)

// cardsPerMove is how much a borrower must gain for each pod that is moved for it. Below that, moves cost more than they win.
const cardsPerMove = 2 * pack.WholeCard

// A method says why a pod may have a victim's room, or returns "".
type method func(p *pass, pod, victim *ledger.Pod) string

// remedies are the methods that are tried together, the gentlest first. The first that makes room is taken.
var remedies = []struct {
	methods []method
	moves   bool
}{
	{[]method{byMoving}, true},
	{[]method{byReclaimingLoan, byPriority, byReclaimingIdle}, false},
	{[]method{byReclaimingIdle, byMoving}, true},
}

// byPriority is not for a borrower: its victim's replacement would take the loan back.
func byPriority(_ *pass, pod, victim *ledger.Pod) string {
	return when(victim.Priority < pod.Priority && !pod.Borrowing && pod.Constraints.MayPreempt, share.EvictionPreempted)
}

func byReclaimingLoan(p *pass, pod, victim *ledger.Pod) string {
	return when(p.borrows(victim) && !pod.Borrowing && victim.Namespace != pod.Namespace &&
		quota.Booked(p.ledger.Snapshot(), pod.Namespace).HasOwnCards(), share.EvictionLoanReclaimed)
}

func byReclaimingIdle(p *pass, _, victim *ledger.Pod) string {
	return when(p.idle[victim.UID] != nil, share.EvictionIdleReclaimed)
}

// byMoving needs to be sure of the replacement's place. It counts on no pod that is leaving, whose grace period may be long.
func byMoving(p *pass, _, victim *ledger.Pod) string {
	return when(victim.Movable && !victim.Terminating && p.trial().Checks(victim), share.EvictionMoved)
}

// borrows reports whether a bound pod runs on a loan, and is not about to stop borrowing.
func (p *pass) borrows(pod *ledger.Pod) bool {
	return pod.Borrowing && (p.entries[pod.UID] == nil || p.entries[pod.UID].turn.way != promoted)
}

// rules returns those by which a pod evicts with some methods.
func (p *pass) rules(pod *ledger.Pod, methods ...method) disruption.Rules {
	alone := func(victim *ledger.Pod) string {
		for _, m := range methods {
			if reason := m(p, pod, victim); reason != "" {
				return reason
			}
		}
		return ""
	}
	mates := func(victim *ledger.Pod) []*ledger.Pod { return p.gangs[gangOf(victim)] }
	isSpared := func(victim *ledger.Pod) bool { return !p.spared[victim.UID].IsZero() }
	return disruption.Rules{
		// A gang leaves as a whole or not at all, but none of its pods can keep a loan from being taken back.
		Reason: func(victim *ledger.Pod) string {
			reason := alone(victim)
			stays := func(mate *ledger.Pod) bool { return alone(mate) == "" }
			if victim.Gang != "" && reason != share.EvictionLoanReclaimed && slices.ContainsFunc(mates(victim), stays) {
				return ""
			}
			return reason
		},
		Spared: func(victim *ledger.Pod) bool { return isSpared(victim) || slices.ContainsFunc(mates(victim), isSpared) },
		Mates:  mates, Pending: p.pending(), Now: p.now,
	}
}

// pending returns the victims that the watch has yet to show as terminating.
func (p *pass) pending() (pods []*ledger.Pod) {
	p.evicted = slices.DeleteFunc(p.evicted, func(e eviction) bool {
		pod := p.ledger.Pod(e.pod.UID)
		return pod == nil || pod.Terminating || p.now.Sub(e.at) > timeouts[Evicting] || !p.spared[e.pod.UID].IsZero()
	})
	for _, e := range p.evicted {
		pods = append(pods, e.pod)
	}
	return pods
}

// makeRoom finds victims on nodes that would take the pod: those that the scheduler has just accepted, and any that the trial can vouch for.
func (d *draft) makeRoom(e *entry, pod *ledger.Pod) *ledger.Assumption {
	c, offered, moves := d.trial.For(pod), d.offered(e), d.movesLeft(pod)
	var obstacle string
	for i, remedy := range remedies {
		// With no idle pod, the last remedy is the first again.
		if remedy.moves && (moves <= 0 || i > 0 && len(d.idle) == 0) {
			continue
		}
		s := disruption.Search{Candidate: c, Rules: d.rules(pod, remedy.methods...)}
		s.Pending, s.MaxMoves = append(s.Pending, d.plan.Pods()...), max(moves, 0)
		sites := offered
		if d.trial.Checks(pod) {
			sites = append(s.Sites(), slices.DeleteFunc(slices.Clone(offered), func(site disruption.Site) bool { return len(site.Proposed) == 0 })...)
		}
		if len(sites) == 0 {
			continue
		}
		place, plan, why := s.Cheapest(sites)
		if place != nil {
			d.take(place.Victims, plan)
			return place
		}
		obstacle = cmp.Or(obstacle, why)
	}
	if obstacle != e.obstacle && e.state != Queued && (obstacle != "" || len(offered) > 0) {
		// The pod's reason changes only when it is tried.
		e.obstacle, e.wokenAt = obstacle, d.now
	}
	return nil
}

func (d *draft) movesLeft(pod *ledger.Pod) int {
	left := disruption.MaxMoves - len(d.homes)
	for _, victim := range d.plan.Victims {
		if victim.Home != nil {
			left--
		}
	}
	if pod.Borrowing {
		return min(left, int(d.chargesOf(pod).options[0].Cards/cardsPerMove), d.churn.movesLeft())
	}
	return left
}

// takeQuota finds pods of a unit's own namespace whose quota would be enough: idle ones, and lower priorities if the quota says so.
func (d *draft) takeQuota(u unit) bool {
	pod, t := u[0].pod.AsBorrower(false), d.trial
	account := t.Account(pod)
	methods, candidates := []method{byReclaimingIdle}, d.idleWhere(func(idle *ledger.Pod) bool { return idle.Namespace == pod.Namespace })
	if account.Preempts() {
		methods, candidates = []method{byPriority, byReclaimingIdle}, nil
		for n := range t.Nodes {
			candidates = append(candidates, slices.DeleteFunc(slices.Clone(n.Pods), func(other *ledger.Pod) bool { return other.Namespace != pod.Namespace })...)
		}
	}
	if !d.mayEvict || len(candidates) == 0 {
		return false
	}
	rules := d.rules(pod, methods...)
	victims := rules.Fewest(t, candidates, func(victims []*ledger.Pod) bool {
		without := account
		for _, victim := range victims {
			without.Used = without.Used.Minus(t.Node(victim.Node).Charges(victim, victim.Booked))
		}
		_, excess := d.claim(without, u, false)
		return excess == nil
	})
	d.take(victims, rules.Plan(t, pod, victims))
	return victims != nil
}

// spareQuotaVictims spares those whose quota is no longer needed, since the victims for the pod's room give theirs too.
func (d *draft) spareQuotaVictims(before placement.Trial) {
	if slices.ContainsFunc(d.plan.Victims, func(v disruption.Victim) bool { return v.Home != nil || v.Gang != "" }) {
		return
	}
	c, n := before.For(d.places[0].Pod), before.Node(d.places[0].Node)
	d.awaited = disruption.SpareInOrder(d.awaited, func(rest []*ledger.Pod) bool { return c.HasRoom(n, rest) && c.Admits(n, rest) })
	d.plan.Victims = slices.DeleteFunc(d.plan.Victims, func(v disruption.Victim) bool { return !v.In(d.awaited) })
	if place, _ := c.Fit(n, d.awaited...); place != nil {
		d.places[0] = place
	}
}

// eviction is one that was asked for.
type eviction struct {
	pod *ledger.Pod
	at  time.Time
}

// evict asks for a plan's evictions, and holds the homes of the pods that it moves.
func (p *pass) evict(plan disruption.Plan) {
	for _, victim := range plan.Victims {
		p.evicted = append(p.evicted, eviction{victim.Pod, p.now})
		if victim.Reason == share.EvictionIdle || victim.Reason == share.EvictionIdleReclaimed {
			p.noteIdled(victim.Pod)
		}
		if victim.Home != nil {
			p.holdHome(victim, plan.Pods())
		}
	}
	if len(plan.Victims) > 0 {
		p.Evictions = append(p.Evictions, plan)
	}
}
