package queue

import (
	"slices"
	"time"

	"github.com/gpuslice/gpuslice/extender/internal/disruption"
	"github.com/gpuslice/gpuslice/extender/internal/ledger"
	"github.com/gpuslice/gpuslice/extender/internal/placement"
)

// volumeTime is how long the scheduler waits for a pod's volumes to be bound, between filter and bind.
const volumeTime = 10 * time.Minute

// hold keeps a place for a pod, and has the pod woken once it is free.
func (p *pass) hold(e *entry, room *ledger.Assumption) bool {
	if p.ledger.Assume(room) != nil {
		return false
	}
	e.turn, e.obstacle, e.roomSince = turn{}, "", time.Time{}
	if len(room.Victims) > 0 {
		e.move(evict, p.now)
	} else {
		e.move(wake, p.now)
		e.wake(p.now)
	}
	p.due(p.now.Add(timeouts[e.state]))
	return true
}

// recover holds the place to which a pod is nominated, if that is free or the pods that have its room or its quota are leaving.
func (p *pass) recover(e *entry, pods []*ledger.Pod) {
	t := p.trial()
	c, n := t.For(e.pod), t.Node(e.pod.Constraints.NominatedNode)
	leaving := slices.DeleteFunc(slices.Clone(pods), func(pod *ledger.Pod) bool {
		return !pod.Terminating || pod.Stuck || pod.Node != n.Name && pod.Namespace != e.pod.Namespace
	})
	leaving = disruption.SpareInOrder(leaving, func(rest []*ledger.Pod) bool { return c.HasRoom(n, rest) })
	if room, _ := c.Fit(n, leaving...); room != nil && p.ledger.Assume(room) == nil {
		e.move(evict, p.now)
	}
}

// tend moves a pod on when its victims have left, its hold has ended, or its state has had its time.
func (p *pass) tend(e *entry) {
	hold, timeout := p.holdOf(e), e.timeout()
	if hold != nil && hold.Retained && e.state != Placed {
		p.release(e)
	}
	if timeout == 0 || hold != nil && hold.Reserved {
		return
	}
	t := p.trial()
	switch {
	case e.state.holds() && hold == nil:
		e.move(lapse, p.now)
	case e.state == Evicting:
		p.awaitVictims(t, e, hold)
	case e.state == Placed && t.AwaitsVolume(e.pod) && p.now.Sub(e.offer.at) < volumeTime:
		// The volume will tie the pod to this node.
		e.since = p.now
		p.due(p.now.Add(timeout / 3))
	case p.due(e.since.Add(timeout)):
		p.giveUp(e, hold)
	}
}

func (p *pass) awaitVictims(t placement.Trial, e *entry, hold *ledger.Assumption) {
	left := stillThere(t, hold.Victims)
	stays := func(victim *ledger.Pod) bool {
		return victim.Stuck || !victim.Terminating && p.due(e.since.Add(timeouts[Evicting]))
	}
	switch {
	case slices.ContainsFunc(left, stays), !e.pod.Bound() && !t.For(hold.Pod).HasRoom(t.Node(hold.Node), left):
		p.release(e)
		e.move(lapse, p.now)
	case len(left) == 0:
		e.move(vacate, p.now)
		e.wake(p.now)
		p.due(p.now.Add(timeouts[Cleared]))
	}
}

// giveUp ends a state that has had its time.
func (p *pass) giveUp(e *entry, hold *ledger.Assumption) {
	p.release(e)
	switch {
	case e.state == Blocked:
		e.avoided = nil
	case e.state.nominates() && e.offer.at.Before(e.since):
		e.move(ignore, p.now)
		p.due(p.now.Add(timeouts[Blocked]))
		return
	case e.state.nominates():
		e.avoided = append(e.avoided, hold.Node)
	}
	e.move(lapse, p.now)
}

// stillThere returns the latest records of those of some pods that still take room.
func stillThere(t placement.Trial, pods []*ledger.Pod) (left []*ledger.Pod) {
	for _, pod := range pods {
		tenants := t.Node(pod.Node).Pods
		if i := slices.IndexFunc(tenants, pod.Is); i >= 0 {
			left = append(left, tenants[i])
		}
	}
	return left
}
