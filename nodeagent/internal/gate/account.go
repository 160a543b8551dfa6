package gate

import (
	"slices"
	"sync"
	"time"

	"github.com/gpuslice/gpuslice/nodeagent/internal/gate/call"
	"github.com/gpuslice/gpuslice/nodeagent/internal/gpu"
)

// pageSize is the largest unit to which the driver rounds an allocation up.
const pageSize = 2 << 20

// account knows what a container holds on one card. It asks NVML each time, so frees, exits and the
// driver's own additions need no tracking. It adds only the allocations that NVML may not show yet.
type account struct {
	// list is never called twice at once.
	list    func() ([]gpu.Process, error)
	timeout time.Duration

	// turn lets one call be decided at a time, and guards the next three fields.
	turn sync.Mutex
	// decided is when a call was last granted or refused.
	decided time.Time
	// late is closed when a call to list returns that nobody waits for any more.
	late chan struct{}
	// used is the last figure that NVML gave.
	used uint64

	mu     sync.Mutex
	grants []*grant
}

// grant is an allocation that was let through. The kernel does not tell the gate when it returns.
type grant struct {
	tid     uint32
	bytes   uint64
	arrived time.Time
	// underWay is false only once the call has certainly returned.
	underWay func() bool
}

type verdict int

const (
	granted verdict = iota
	refused
	// unchecked is let through, although the use is not known.
	unchecked
	// undecided fits only if some of the grants under way are already part of the use, or fail.
	undecided
)

// decide judges an allocation. NVML's figure, used, may include any part of the pending bytes.
func decide(bytes, used, pending, room uint64) verdict {
	switch {
	case bytes > room || used+wholePages(bytes) > room:
		return refused
	case used+pending+wholePages(bytes) > room:
		return undecided
	default:
		return granted
	}
}

func wholePages(bytes uint64) uint64 { return (bytes + pageSize - 1) &^ (pageSize - 1) }

// admit decides on an allocation, and returns the use that it went by. Unless it is refused, it counts from now on.
func (a *account) admit(asked *grant, limit Limit, counts func(pid int) bool) (verdict, uint64) {
	a.turn.Lock()
	defer a.turn.Unlock()
	// A queue that moves is no failure, however long it is.
	overdue := func() bool { return min(time.Since(asked.arrived), time.Since(a.decided)) > a.timeout }
	v := undecided
	for pause := 100 * time.Microsecond; ; pause = min(2*pause, 10*time.Millisecond) {
		// In this order, a grant that returns in between is counted twice. In the other it would be missed.
		pending := a.pending()
		if a.measure(counts) {
			v = decide(asked.bytes, a.used, pending, limit.room())
		} else if v = decide(asked.bytes, 0, 0, limit.room()); v != refused {
			v = unchecked
		}
		if v == undecided && overdue() {
			v = unchecked
		}
		if v != undecided {
			break
		}
		time.Sleep(pause)
	}
	if v != unchecked {
		a.decided = time.Now()
	}
	if v != refused {
		a.mu.Lock()
		a.grants = append(a.grants, asked)
		a.mu.Unlock()
	}
	return v, a.used
}

// view returns the card as the container should see it. If NVML does not answer, its last figure stands.
func (a *account) view(limit Limit, counts func(pid int) bool) call.View {
	a.turn.Lock()
	defer a.turn.Unlock()
	a.measure(counts)
	return call.View{Total: limit.Bytes, Free: limit.room() - min(a.used, limit.room())}
}

// pending returns the bytes of the grants that may still be under way.
func (a *account) pending() (bytes uint64) {
	a.mu.Lock()
	grants := slices.Clone(a.grants)
	a.mu.Unlock()
	for _, g := range grants {
		if g.underWay() {
			bytes += wholePages(g.bytes)
		} else {
			a.revoke(g)
		}
	}
	return bytes
}

func (a *account) revoke(g *grant) { a.drop(func(other *grant) bool { return other == g }) }

func (a *account) drop(match func(*grant) bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.grants = slices.DeleteFunc(a.grants, match)
}

// measure updates a.used, and reports whether NVML answered in time. A call to
// NVML cannot be cancelled, so while one is overdue, measure fails at once.
func (a *account) measure(counts func(pid int) bool) bool {
	if a.late != nil {
		select {
		case <-a.late:
			a.late = nil
		default:
			return false
		}
	}
	var processes []gpu.Process
	var err error
	done := make(chan struct{})
	go func() {
		defer close(done)
		processes, err = a.list()
	}()
	select {
	case <-done:
	case <-time.After(a.timeout):
		a.late = done
		return false
	}
	if err != nil {
		return false
	}
	a.used = 0
	for _, p := range processes {
		if counts(p.PID) {
			a.used += p.Bytes
		}
	}
	return true
}
