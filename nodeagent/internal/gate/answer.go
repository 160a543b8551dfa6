package gate

import (
	"slices"
	"time"

	"github.com/gpuslice/gpuslice/nodeagent/internal/gate/call"
)

// handle answers one call, and frees its entry.
func (g *gate) handle(l *listener, e *entry) {
	defer g.journal.release(e)
	c := &caller{listener: l, notification: e.notification}
	g.accounts.forget(c.tid)
	// CUDA makes many calls before its first allocation, in which time NVML can start.
	// A container that never calls the driver is spared that memory.
	g.warmUp.Do(func() {
		for _, limit := range g.spec.Load().Limits {
			go func() { _, _ = g.accounts.cards.Card(limit.UUID) }()
		}
	})
	if read := call.Read(uint32(c.args[1]), c.args[2], c); read == nil || !g.answer(c, read) {
		l.letThrough(c.id)
	}
}

// answer reports whether it has dealt with the call.
func (g *gate) answer(c *caller, read call.Call) bool {
	spec := g.readSpec()
	driver, found := c.borrowDriver(spec.DriverRoot)
	if !found {
		return false
	}
	defer driver.close()
	limit, known := limitOn(spec.Limits, func() string { return read.Target().Card(driver) })
	allocation, allocates := read.(call.Allocation)
	if !known && allocates {
		g.report(func(s *Status) { s.Unchecked++ })
	}
	if limit.Bytes == 0 {
		return false
	}
	a, counts := g.accounts.of(limit.UUID), c.peers(spec.ContainerID)
	if allocates {
		driver.close()
		return g.allocate(c, allocation, limit, a, counts)
	}
	writes := read.(call.SizeQuery).Answer(driver, a.view(limit, counts))
	driver.close()
	return writes != nil && c.reply(writes)
}

// limitOn returns the limit on a call's card, which it asks for only if there is a choice.
func limitOn(limits []Limit, card func() string) (limit Limit, known bool) {
	if len(limits) == 1 {
		return limits[0], true
	}
	uuid := card()
	if i := slices.IndexFunc(limits, func(l Limit) bool { return l.UUID == uuid }); i >= 0 {
		return limits[i], true
	}
	return Limit{}, false
}

func (g *gate) allocate(c *caller, allocation call.Allocation, limit Limit, a *account, counts func(pid int) bool) bool {
	asked := &grant{tid: c.tid, bytes: allocation.Bytes, arrived: time.Now(), underWay: c.underWay()}
	verdict, used := a.admit(asked, limit, counts)
	if verdict != refused {
		if !c.listener.letThrough(c.id) {
			a.revoke(asked)
		} else if verdict == unchecked {
			g.report(func(s *Status) { s.Unchecked++ })
		}
		return true
	}
	// The container may exit on the refusal before it is reported.
	g.hold()
	defer g.release()
	if !c.reply(allocation.Refusal()) {
		return false
	}
	g.report(func(s *Status) {
		if s.Cards == nil {
			s.Cards = map[string]Refusals{}
		}
		s.Cards[limit.UUID] = Refusals{Count: s.Cards[limit.UUID].Count + 1, Asked: allocation.Bytes, Used: used, Limit: limit.Bytes, At: time.Now()}
	})
	return true
}
