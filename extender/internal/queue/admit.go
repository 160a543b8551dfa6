package queue

import (
	"cmp"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/types"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/extender/internal/ledger"
	"github.com/gpuslice/gpuslice/extender/internal/pack"
	"github.com/gpuslice/gpuslice/extender/internal/quota"
)

// admission shares out one namespace's quota. Its answers are made anew in each pass, so
// the quota follows the pods that can use it. Each field of Charges is what some pods have claimed.
type admission struct {
	*pass
	account  quota.Account
	priority int32
	// ahead is for the pods of higher priority that still wait, and arriving for those that the scheduler is about to try.
	ahead, arriving ledger.Charges
	// At this priority, waiting is for the pods that wait for room, and wanted for those that wait for quota.
	waiting, wanted ledger.Charges
	// pools is for the pods that could run on none of today's nodes. Each keeps quota only from
	// pods that ask for the same nodes, so that an autoscaler sees no more of those than the quota holds.
	pools map[string]ledger.Charges
	// promotions is what changes as borrowers stop borrowing.
	promotions ledger.Charges
	// keepsQuota is set once quota is kept for a pod that has waited long, which it is for one at most.
	keepsQuota bool
}

// admit takes the units of one namespace, in the queue's order.
func (p *pass) admit(units []unit) {
	if len(units) == 0 {
		return
	}
	a := admission{pass: p, account: quota.Open(p.ledger.Snapshot(), units[0][0].pod.Namespace, nil), pools: map[string]ledger.Charges{}}
	for _, u := range units {
		if u[0].pod.Priority != a.priority {
			a.priority, a.ahead = u[0].pod.Priority, a.ahead.Plus(a.waiting).Plus(a.wanted)
			a.waiting, a.wanted = nil, nil
		}
		if u[0].pod.Bound() {
			a.promote(u)
			continue
		}
		// The account has the holds.
		u.set(turn{})
		switch unheld := a.unheld(u); {
		case len(unheld) == 0, u[0].pod.Constraints.OtherGates:
		case u.has(Blocked):
			u.set(turn{reason: when(len(u) > 1, share.ReasonGangWaiting)})
		case len(a.account.Quotas) == 0 || u[0].pod.Constraints.Invalid != "":
			a.accept(unheld)
		default:
			a.judge(unheld)
		}
	}
	// No hold stands for a promotion until the watch shows it, so every pod must leave room for it.
	for _, u := range units {
		for i := 0; i < len(u) && len(a.promotions) > 0; i++ {
			u[i].turn.kept = u[i].turn.kept.Plus(a.promotions)
		}
	}
}

// promote has running borrowers stop borrowing, if their namespace's own cards have room.
func (a *admission) promote(u unit) {
	decided := u[0].turn.way == promoted
	u.set(turn{kept: a.ahead})
	var change ledger.Charges
	for _, e := range u {
		n := a.ledger.Snapshot().Node(e.pod.Node)
		change = change.Plus(n.Charges(e.pod.AsBorrower(false), e.pod.Booked)).Minus(n.Charges(e.pod, e.pod.Booked))
	}
	if len(change) > 0 && (decided || a.account.Claiming(a.ahead).Claiming(a.arriving).Excess(change) == nil) {
		u.set(turn{kept: a.ahead, way: promoted})
		a.account.Used, a.promotions = a.account.Used.Plus(change), a.promotions.Plus(change)
	}
}

func (a *admission) judge(u unit) {
	first, size := u[0], a.sizeOf(u)
	pool := first.pod.Constraints.Pool()
	firm := a.account.Claiming(a.ahead).Claiming(a.arriving)
	all := firm.Claiming(a.waiting)
	if !size.today {
		all = all.Claiming(a.pools[pool])
	} else if first.state == Admitted && !first.pod.Tried() && len(u) == 1 {
		// It could pass those that wait for room anyway, so it keeps its turn until its first try.
		all = firm
	}
	// A gang borrows as a whole, so that it can be reclaimed as one.
	borrows := a.gangBorrows(first)
	claim, excess := a.claim(all, u, borrows)
	if excess == nil && !borrows {
		a.accept(u)
	} else {
		a.deny(u, firm, excess, borrows)
	}
	if !size.today {
		if excess == nil && !size.lacksClaim {
			a.pools[pool] = a.pools[pool].Plus(claim)
		}
		return
	}
	// What could never be within the namespace's own cards is claimed as a loan, or not at all.
	unused, long := quota.Account{Quotas: a.account.Quotas}, !a.keepsQuota && a.waitedLong(first)
	if excess != nil && (long && a.mayBorrow(u) || unused.Excess(claim) != nil) {
		claim, _ = a.claim(all, u, true)
	}
	switch {
	case unused.Excess(claim) != nil:
	case excess == nil && first.state == Admitted && len(u) == 1:
		a.arriving = a.arriving.Plus(claim)
	case long:
		a.ahead, a.keepsQuota = a.ahead.Plus(claim), true
	case excess == nil:
		a.waiting = a.waiting.Plus(claim)
	default:
		a.wanted = a.wanted.Plus(claim)
	}
}

// claim returns what all of a unit's pods count for, and a limit that has no room for that, or nil.
func (p *pass) claim(account quota.Account, u unit, borrowing bool) (claim ledger.Charges, excess *pack.Excess) {
	for _, e := range u {
		charge, over := account.Claiming(claim).Choose(p.chargesOf(e.pod).options, borrowing)
		claim, excess = claim.Plus(charge), cmp.Or(excess, over)
	}
	return claim, excess
}

func (a *admission) accept(u unit) {
	u.set(turn{way: withinCards, kept: a.ahead, reason: when(len(u[0].gang) > 1, share.ReasonGangWaiting)})
	for _, e := range u {
		e.move(admit, a.now)
		if e.state == Admitted && e.pod.Constraints.Refused {
			e.move(refuse, a.now)
		} else if e.pod.Tried() {
			e.move(miss, a.now)
		}
	}
}

// deny keeps a unit in the queue, and says by which way it may still get room, if it finds some.
func (a *admission) deny(u unit, firm quota.Account, excess *pack.Excess, mustBorrow bool) {
	t := turn{way: takingQuota, reason: share.ReasonGangWaiting, kept: firm.Claimed}
	if excess != nil {
		t.reason, t.limit = share.ReasonOverQuota, excess.Limit
	}
	if _, over := a.claim(firm, u, false); over == nil && !mustBorrow {
		t.way = withinCards
	} else if a.mayBorrow(u) {
		if _, over := a.claim(firm, u, true); over == nil {
			t.way = borrowing
		}
	}
	u.set(t)
	for _, e := range u {
		e.move(deny, a.now)
	}
}

func (a *admission) mayBorrow(u unit) bool {
	return a.account.Lends() && !slices.ContainsFunc(u, func(e *entry) bool { return !e.pod.MayBorrow })
}

// waitedLong reports whether a pod is due a kept place, and first turn at its quota.
func (p *pass) waitedLong(e *entry) bool {
	return p.options.ReserveAfter > 0 && p.due(e.pod.Created.Add(p.options.ReserveAfter)) && !e.pod.ReplacesIdle
}

// likeness is equal for units that the same nodes and cards would take.
type likeness struct {
	namespace, shape, claims string
	controller               types.UID
	priority                 int32
	pods                     int
	way                      way
	meek, mayBorrow          bool
}

func likenessOf(u unit, by way) likeness {
	pod, c := u[0].pod, u[0].pod.Constraints
	return likeness{
		namespace: pod.Namespace, shape: c.Shape(), claims: strings.Join(c.Claims, ","), controller: pod.Controller,
		priority: pod.Priority, pods: len(u), way: by, meek: pod.ReplacesIdle || !c.MayPreempt,
	}
}

// charges is the answer of placement's Charges.
type charges struct {
	options           []ledger.Charge
	today, lacksClaim bool
}

// sizeOf tells whether all of a unit's pods could run on today's nodes, and whether any lacks a claim.
func (p *pass) sizeOf(u unit) charges {
	size := charges{today: true}
	for _, e := range u {
		own := p.chargesOf(e.pod)
		size.today, size.lacksClaim = size.today && own.today, size.lacksClaim || own.lacksClaim
	}
	return size
}

func (p *pass) chargesOf(pod *ledger.Pod) charges {
	key := likeness{namespace: pod.Namespace, shape: pod.Constraints.Shape(), claims: strings.Join(pod.Constraints.Claims, ","), mayBorrow: pod.MayBorrow}
	size, known := p.charges[key]
	if !known {
		if p.charges == nil {
			p.charges = map[likeness]charges{}
		}
		t := p.trial()
		size.options, size.today = t.For(pod).Charges()
		size.lacksClaim = t.LacksClaim(pod)
		p.charges[key] = size
	}
	return size
}
