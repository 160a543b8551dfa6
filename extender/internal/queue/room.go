package queue

import (
	"slices"
	"time"

	"github.com/gpuslice/gpuslice/extender/internal/disruption"
	"github.com/gpuslice/gpuslice/extender/internal/ledger"
	"github.com/gpuslice/gpuslice/extender/internal/placement"
)

const (
	// maxAvoided bounds the nodes for which a pod is woken in vain. The scheduler may refuse them for reasons that the ledger can't see.
	maxAvoided = 8
	// maxForeseen bounds the pods for which borrowers leave room.
	maxForeseen = 16
	// An attempt that fails after more than longSearch of an Evaluator's work is made again only after searchRest.
	longSearch, searchRest = 20_000, 5 * time.Second
)

// findRoom makes up for three gaps in the scheduler. It retries a refused pod only when a pod or a
// node changes, so it misses room that comes from a GPUNode, a quota or a hold. It tries only a sample
// of the nodes. And its preemption sees only a node's totals.
func (p *pass) findRoom(u unit, borrowers bool) {
	if u[0].pod.Bound() || u[0].turn.way == noWay && len(u) == 1 && p.keptFor(u[0]) == nil {
		return
	}
	unheld := p.unheld(u)
	// A takeover may have replaced the entries since this pass began.
	if len(unheld) == 0 || p.entries[u[0].pod.UID] != u[0] || (unheld[0].turn.way == borrowing) != borrowers {
		return
	}
	first, by := unheld[0], unheld[0].turn.way
	// The scheduler places most pods by itself, so one that starts alone has its try first.
	waits := by != noWay && first.pod.Constraints.Invalid == "" && !unheld.has(Arrived) && (first.state != Admitted || len(u) > 1)
	if first.state == Admitted && len(u) == 1 && len(p.arriving) < maxForeseen {
		p.arriving = append(p.arriving, first)
	}
	if waits && (p.attempt(unheld, by) || by == borrowing && p.attempt(unheld, takingQuota)) {
		return
	}
	// A gang that cannot have every place holds none.
	p.abandon(u)
	p.keepPlace(u, waits && by != takingQuota && first.state != Blocked && len(unheld) == len(u))
}

// attempt holds a place for each of a unit's pods, or for none.
func (p *pass) attempt(u unit, by way) bool {
	like, first := likenessOf(u, by), u[0]
	// A pod that the scheduler has told us more of is not like the others.
	special := len(first.avoided) > 0 || len(p.offered(first)) > 0
	if !special && p.failed[like] {
		return false
	}
	t := p.trial()
	if by == borrowing {
		t = p.afterArrivals(t)
	}
	d := draft{pass: p, trial: t.Keeping(first.turn.kept), by: by, plan: disruption.Plan{Gainer: first.pod}}
	d.mayEvict = !first.pod.ReplacesIdle && (special || p.due(p.fruitless[like]))
	start := d.trial.Work()
	if d.complete(u) && d.commit(u) {
		return true
	}
	if d.trial.Work()-start > longSearch {
		p.fruitless[like] = p.now.Add(searchRest)
	}
	p.failed[like] = p.failed[like] || !special && first.roomSince.IsZero()
	if len(u) == 1 && by != takingQuota {
		first.offer.sites = nil
	}
	return false
}

// afterArrivals returns a trial in which the pods that the scheduler is about to try have their places.
// A borrower that was given one of those would only lose it, with its gate lifted.
func (p *pass) afterArrivals(t placement.Trial) placement.Trial {
	for _, place := range p.foreseen {
		if latest := p.ledger.Pod(place.Pod.UID); latest != nil && !latest.Bound() && p.ledger.Assumed(latest.UID) == nil {
			t = t.Place(place)
		}
	}
	for _, e := range p.arriving {
		if place := t.Best(e.pod, placement.Anywhere); place != nil && e.state == Admitted {
			// Admission has counted its quota.
			place.Charges = nil
			t, p.foreseen = t.Place(place), append(p.foreseen, place)
		}
	}
	p.arriving = nil
	return t
}

// offered returns the nodes on which the scheduler has just accepted a pod.
func (p *pass) offered(e *entry) []disruption.Site {
	if p.now.Sub(e.offer.at) < offerTime {
		return e.offer.sites
	}
	return nil
}

// draft is an attempt under way. Its trial has the places so far, and lacks their victims.
type draft struct {
	*pass
	trial    placement.Trial
	by       way
	mayEvict bool
	places   []*ledger.Assumption
	// awaited must leave before the unit starts. The plan evicts those that are not leaving already, and their gangs.
	awaited []*ledger.Pod
	plan    disruption.Plan
	// unsure is set once a pod has a place at which the scheduler might refuse it.
	unsure bool
}

// complete finds every place that the unit needs.
func (d *draft) complete(u unit) bool {
	before := d.trial
	if d.by == takingQuota && !d.takeQuota(u) {
		return false
	}
	for _, e := range u {
		pod := e.pod.AsBorrower(d.by == borrowing)
		if !d.hasQuota(pod) {
			e.roomSince = time.Time{}
			return false
		}
		place := d.freeRoom(e, pod, len(u) == 1)
		if place == nil && d.mayEvict {
			place = d.makeRoom(e, pod)
		}
		if place == nil {
			return false
		}
		d.places, d.trial = append(d.places, place), d.trial.Place(place)
	}
	if d.by == takingQuota && len(u) == 1 {
		d.spareQuotaVictims(before)
	}
	return !d.unsure || len(d.awaited) == 0
}

// hasQuota reports whether the quota still has room for a pod, which those before it in this pass may have taken.
// Otherwise its search for room would evict pods of its own namespace for their quota.
func (d *draft) hasQuota(pod *ledger.Pod) bool {
	account := d.trial.Account(pod)
	if len(account.Quotas) == 0 {
		return true
	}
	_, excess := account.Choose(d.chargesOf(pod).options, pod.Borrowing)
	return excess == nil
}

func (d *draft) freeRoom(e *entry, pod *ledger.Pod, alone bool) *ledger.Assumption {
	if len(e.avoided) >= maxAvoided {
		return nil
	}
	checked, sites := d.trial.Checks(pod), d.offered(e)
	accepted := func(node string) bool {
		return slices.ContainsFunc(sites, func(site disruption.Site) bool { return site.Node == node && len(site.Proposed) == 0 })
	}
	place := d.trial.Best(pod, func(n *ledger.NodeInfo) bool {
		return !slices.Contains(e.avoided, n.Name) && (checked || alone || len(sites) == 0 || accepted(n.Name))
	})
	if place == nil {
		e.roomSince = time.Time{}
		return nil
	}
	if checked || !alone || e.state != Unschedulable {
		d.unsure = d.unsure || !checked && !accepted(place.Node)
		return place
	}
	// The scheduler may have its reason to refuse that node, so the pod holds nothing there.
	if e.roomSince.IsZero() {
		e.roomSince = d.now
	}
	if d.due(e.roomSince.Add(holdTime)) {
		e.move(ignore, d.now)
		d.ledger.Touch()
	}
	return nil
}

// take adds victims to the draft.
func (d *draft) take(awaited []*ledger.Pod, plan disruption.Plan) {
	d.awaited = append(d.awaited, awaited...)
	d.plan.Victims = append(d.plan.Victims, plan.Victims...)
	d.trial = d.trial.Remove(slices.Concat(awaited, plan.Pods())...)
	for _, victim := range plan.Victims {
		if victim.Home != nil {
			d.trial = d.trial.Place(victim.Home)
		}
	}
}

// commit holds the draft's places, and asks for its evictions.
func (d *draft) commit(u unit) bool {
	for i, e := range u {
		// Each waits for all of the victims, so that a gang's pods are woken together.
		place := *d.places[i]
		place.Victims = d.awaited
		if !d.hold(e, &place) {
			return false
		}
	}
	d.evict(d.plan)
	return true
}
