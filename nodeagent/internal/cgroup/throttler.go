package cgroup

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"
)

// Period is the time from one pulse to the next, so no pause is longer.
const Period = 100 * time.Millisecond

// Order asks for some processes of one container to be paused for a part of every period.
type Order struct {
	Processes []*Process
	Part      float64
	// Report is told of each pause, or of why there was none.
	Report func(paused time.Duration, err error)
}

// Throttler pauses processes in short pulses. All pulses start together, so
// that the time they free goes to the containers that are not paused.
type Throttler struct {
	tree     *Tree
	freezers map[freezer]bool
	changed  chan struct{}

	mu sync.Mutex
	// orders holds each card's orders, by container ID.
	orders map[int]map[string]Order
}

// pulse is an order whose processes are in their freezers.
type pulse struct {
	Order
	freezers []freezer
	paused   time.Duration
	err      error
}

// NewThrottler returns a Throttler that has no orders.
func NewThrottler(tree *Tree) *Throttler {
	return &Throttler{tree: tree, changed: make(chan struct{}, 1), orders: map[int]map[string]Order{}}
}

// Set replaces a card's orders, which are keyed by container ID, from the next period on. It never blocks.
func (t *Throttler) Set(card int, orders map[string]Order) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.orders[card] = orders
	select {
	case t.changed <- struct{}{}:
	default:
	}
}

// merged returns one order for each container. One that is paused for several cards gets the longest pause.
func (t *Throttler) merged() []Order {
	t.mu.Lock()
	defer t.mu.Unlock()
	merged := map[string]Order{}
	for _, card := range slices.Sorted(maps.Keys(t.orders)) {
		for id, order := range t.orders[card] {
			order.Part, order.Processes = max(order.Part, merged[id].Part), slices.Concat(order.Processes, merged[id].Processes)
			merged[id] = order
		}
	}
	return slices.Collect(maps.Values(merged))
}

// Run carries out the orders until ctx ends, and leaves nothing paused.
func (t *Throttler) Run(ctx context.Context) {
	defer t.arrange(nil)
	var pulses []pulse
	for {
		var next <-chan time.Time
		if len(pulses) > 0 {
			next = time.After(Period)
			tick(pulses)
		}
		select {
		case <-ctx.Done():
			return
		case <-next:
		case <-t.changed:
			// Moving a process can take many milliseconds, so it is done while none is frozen.
			pulses = t.arrange(t.merged())
			if next != nil {
				<-next
			}
		}
	}
}

// arrange puts the orders' processes in freezers, releases all other freezers, and returns the shortest pulse first.
func (t *Throttler) arrange(orders []Order) []pulse {
	var pulses []pulse
	inUse := map[freezer]bool{}
	for _, order := range orders {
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
		pulses = append(pulses, pulse{Order: order, freezers: slices.Collect(maps.Keys(pids)), err: errors.Join(errs...)})
	}
	for f := range t.freezers {
		if !inUse[f] && f.release() != nil {
			inUse[f] = true // Tried again with the next orders.
		}
	}
	t.freezers = inUse
	slices.SortFunc(pulses, func(a, b pulse) int { return cmp.Compare(a.Part, b.Part) })
	return pulses
}

// tick freezes and thaws each order once. Reports wait until all are thawed, since they may block.
func tick(pulses []pulse) {
	start := time.Now()
	for i := range pulses {
		pulses[i].each(freezer.freeze)
	}
	for i := range pulses {
		time.Sleep(time.Duration(min(pulses[i].Part, 1)*float64(Period)) - time.Since(start))
		pulses[i].each(freezer.thaw)
		if len(pulses[i].freezers) > 0 && pulses[i].err == nil {
			pulses[i].paused = time.Since(start)
		}
	}
	for _, pulse := range pulses {
		pulse.Report(pulse.paused, pulse.err)
	}
}

func (p *pulse) each(do func(freezer) error) {
	p.paused = 0
	for _, f := range p.freezers {
		if err := ignoreGone(do(f)); err != nil {
			p.err = err
		}
	}
}
