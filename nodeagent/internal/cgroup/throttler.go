package cgroup

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// Period is the time from one pulse to the next. A long pause spans several.
	Period = 100 * time.Millisecond
	// MaxPause is the longest that a process stays paused, whatever is ordered.
	MaxPause = 10 * time.Second
)

// Order asks for some processes of one container to be paused again and again.
type Order struct {
	Processes []*Process
	// Length is that of each pause. The processes run for the rest of the period in which it ends.
	Length time.Duration
	// Expires ends the order if its sender hangs.
	Expires time.Time
	// Report is told in each period for how long they were paused, or why they were not.
	Report func(paused time.Duration, err error)
}

// PausedFor returns how much of the period that begins at start belongs to a pause that began at since.
// If it is the whole Period, the pause goes on.
//
// All pauses end at each multiple of MaxPause on the clock. So containers with the longest pauses
// run at the same time, and share one short turn on the card where each would have had its own.
func PausedFor(length time.Duration, since, start time.Time) time.Duration {
	if start.Sub(since)+Period/2 < length.Truncate(Period) && start.Add(Period).Truncate(MaxPause).Equal(since.Truncate(MaxPause)) {
		return Period
	}
	return length % Period
}

// Throttler pauses processes in pulses. All pulses start together, so
// that the time they free goes to the containers that are not paused.
type Throttler struct {
	tree     *Tree
	guard    guard
	freezers map[freezer]bool
	changed  chan struct{}
	// busySince is when Run last woke, and nil while it has nothing to do.
	busySince atomic.Pointer[time.Time]

	mu sync.Mutex
	// orders holds each card's orders, by container ID.
	orders map[int]map[string]Order
}

// pulse is an order whose processes are in their freezers.
type pulse struct {
	Order
	freezers []freezer
	// since is when the present pause began, or zero between two.
	since time.Time
	// paused is its part of the present period.
	paused time.Duration
	err    error
}

// NewThrottler returns a Throttler that has no orders.
func NewThrottler(tree *Tree) *Throttler {
	return &Throttler{tree: tree, guard: guard{tree: tree}, changed: make(chan struct{}, 1), orders: map[int]map[string]Order{}}
}

// Set replaces a card's orders, which are keyed by container ID, from the next period on. It never blocks.
// A pause that has already lasted its new length ends in that period.
func (t *Throttler) Set(card int, orders map[string]Order) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.orders[card] = orders
	select {
	case t.changed <- struct{}{}:
	default:
	}
}

// Stalled reports whether Run has been stuck for a minute. The guard has long since ended its pauses.
func (t *Throttler) Stalled() bool {
	since := t.busySince.Load()
	return since != nil && time.Since(*since) > time.Minute
}

// merged returns one order for each container. One that is paused for several cards gets the longest pause.
func (t *Throttler) merged() map[string]Order {
	t.mu.Lock()
	defer t.mu.Unlock()
	merged := map[string]Order{}
	for _, card := range slices.Sorted(maps.Keys(t.orders)) {
		for id, order := range t.orders[card] {
			if order.expired() {
				continue
			}
			order.Length, order.Processes = max(order.Length, merged[id].Length), slices.Concat(order.Processes, merged[id].Processes)
			merged[id] = order
		}
	}
	return merged
}

func (o Order) expired() bool { return time.Now().After(o.Expires) }

// Run carries out the orders until ctx ends, and leaves nothing paused.
func (t *Throttler) Run(ctx context.Context) {
	defer t.guard.stop()
	defer t.arrange(nil, nil)
	var pulses map[string]*pulse
	for ctx.Err() == nil {
		if len(pulses) == 0 {
			t.busySince.Store(nil)
			select {
			case <-ctx.Done():
			case <-t.changed:
				pulses = t.arrange(t.merged(), nil)
			}
			continue
		}
		t.busySince.Store(new(time.Now()))
		current := slices.Collect(maps.Values(pulses))
		if err := t.guard.heartbeat(); err != nil {
			pulses = t.arrange(nil, nil)
			for _, p := range current {
				p.Report(0, err)
			}
			continue
		}
		next := time.After(Period)
		tick(current)
		// Moving a process can take many milliseconds, so it is done where it lengthens no short pause.
		if t.takeChange() || slices.ContainsFunc(current, (*pulse).expired) {
			pulses = t.arrange(t.merged(), pulses)
		}
		<-next
	}
}

func (t *Throttler) takeChange() bool {
	select {
	case <-t.changed:
		return true
	default:
		return false
	}
}

// arrange puts the orders' processes in freezers, and releases all other freezers. Pauses in progress go on.
func (t *Throttler) arrange(orders map[string]Order, before map[string]*pulse) map[string]*pulse {
	pulses, inUse := map[string]*pulse{}, map[freezer]bool{}
	for id, order := range orders {
		pids := map[freezer][]int{}
		var errs []error
		for _, process := range order.Processes {
			if f, err := t.tree.isolate(process); err == nil {
				pids[f] = append(pids[f], process.PID)
			} else if _, goneErr := process.verify(); goneErr == nil {
				errs = append(errs, err)
			}
		}
		for f := range pids {
			inUse[f] = true
			errs = append(errs, f.keepOnly(pids[f]))
		}
		pulses[id] = &pulse{Order: order, freezers: slices.Collect(maps.Keys(pids)), err: errors.Join(errs...)}
		if was := before[id]; was != nil {
			pulses[id].since = was.since
		}
	}
	for f := range t.freezers {
		if !inUse[f] && f.release() != nil {
			inUse[f] = true // Tried again with the next orders.
		}
	}
	t.freezers = inUse
	t.guard.watch(inUse)
	return pulses
}

// tick freezes every order, and thaws those whose pause ends in this period. Reports come last, since they may block.
func tick(pulses []*pulse) {
	start := time.Now()
	for _, p := range pulses {
		p.since = cmp.Or(p.since, start)
		p.paused = PausedFor(p.Length, p.since, start)
		p.each(freezer.freeze)
	}
	slices.SortFunc(pulses, func(a, b *pulse) int { return cmp.Compare(a.paused, b.paused) })
	for _, p := range pulses {
		if p.paused < Period {
			time.Sleep(p.paused - time.Since(start))
			p.each(freezer.thaw)
			p.since, p.paused = time.Time{}, min(time.Since(start), guardTimeout)
		}
	}
	for _, p := range pulses {
		if len(p.freezers) == 0 || p.err != nil {
			p.paused = 0
		}
		p.Report(p.paused, p.err)
	}
}

func (p *pulse) each(do func(freezer) error) {
	for _, f := range p.freezers {
		if err := ignoreGone(do(f)); err != nil {
			p.err = err
		}
	}
}
