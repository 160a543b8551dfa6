package cgroup

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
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

// Pulser pauses processes in short pulses. All pulses start together, so
// that the card is left to the neighbours for whom they are made.
type Pulser struct {
	tree   *Tree
	orders chan []Order
	pens   map[pen]bool
}

// pulse is an order whose processes are in their pens.
type pulse struct {
	Order
	pens   []pen
	paused time.Duration
	err    error
}

// NewPulser returns a Pulser that has no orders.
func NewPulser(tree *Tree) *Pulser {
	return &Pulser{tree: tree, orders: make(chan []Order, 1)}
}

// Set replaces all orders, from the next period on. It never blocks, and is not safe for concurrent use.
func (p *Pulser) Set(orders []Order) {
	select {
	case <-p.orders:
	default:
	}
	p.orders <- orders
}

// Run carries out the orders until ctx ends, and leaves nothing paused.
func (p *Pulser) Run(ctx context.Context) {
	defer p.arrange(nil)
	var pulses []pulse
	for {
		var next <-chan time.Time
		if len(pulses) > 0 {
			next = time.After(Period)
			beat(pulses)
		}
		select {
		case <-ctx.Done():
			return
		case <-next:
		case orders := <-p.orders:
			// Moving a process can take many milliseconds, so it is done while none is frozen.
			pulses = p.arrange(orders)
			if next != nil {
				<-next
			}
		}
	}
}

// arrange puts the orders' processes in pens, releases all other pens, and returns the shortest pulse first.
func (p *Pulser) arrange(orders []Order) []pulse {
	var pulses []pulse
	inUse := map[pen]bool{}
	for _, order := range orders {
		pids := map[pen][]int{}
		var errs []error
		for _, process := range order.Processes {
			if pen, err := p.tree.enclose(process); err == nil {
				pids[pen] = append(pids[pen], process.PID)
			} else if _, proof := process.prove(); proof == nil {
				errs = append(errs, err)
			}
		}
		for pen := range pids {
			inUse[pen] = true
			errs = append(errs, pen.keepOnly(pids[pen]))
		}
		pulses = append(pulses, pulse{Order: order, pens: slices.Collect(maps.Keys(pids)), err: errors.Join(errs...)})
	}
	for pen := range p.pens {
		if !inUse[pen] && pen.release() != nil {
			inUse[pen] = true // Tried again with the next orders.
		}
	}
	p.pens = inUse
	slices.SortFunc(pulses, func(a, b pulse) int { return cmp.Compare(a.Part, b.Part) })
	return pulses
}

// beat makes one pulse of each. Reports wait until all are thawed, since they may block.
func beat(pulses []pulse) {
	start := time.Now()
	for i := range pulses {
		pulses[i].each(pen.freeze)
	}
	for i := range pulses {
		time.Sleep(time.Duration(min(pulses[i].Part, 1)*float64(Period)) - time.Since(start))
		pulses[i].each(pen.thaw)
		if len(pulses[i].pens) > 0 && pulses[i].err == nil {
			pulses[i].paused = time.Since(start)
		}
	}
	for _, pulse := range pulses {
		pulse.Report(pulse.paused, pulse.err)
	}
}

func (p *pulse) each(do func(pen) error) {
	p.paused = 0
	for _, pen := range p.pens {
		if err := ignoreGone(do(pen)); err != nil {
			p.err = err
		}
	}
}
