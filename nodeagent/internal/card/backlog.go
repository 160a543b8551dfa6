package card

import (
	"time"

	"github.com/gpuslice/gpuslice/nodeagent/internal/cgroup"
)

const (
	// A long pause is followed by a turn that is a ninth as long, as a pulse is, but by no more than maxTurn.
	maxTurn = 50 * time.Millisecond
	// maxCredit is how far a container may fall behind its target before it goes back to pulses.
	maxCredit = 3 * time.Second
	// maxArrears is the most debt that it brings along from the pulses.
	maxArrears = 5 * time.Second
	// minSlack and maxSlack bound the idle time that a card remembers.
	minSlack, maxSlack = -2 * time.Second, time.Second / 2
)

// backlog controls the long pauses of a container that pulses do not hold. Whenever it is thawed such a
// container queues work, or gets a time slice, and that runs through the next pulse.
//
// One sample says nothing of a pause that spans several. So the container runs up a debt for what it uses
// above its target, and each pause lasts until the debt is paid.
type backlog struct {
	// long is set while the debt decides the pauses.
	long bool
	// debt is the time for which the container would have to use nothing to be back at its target.
	debt time.Duration
	// futile counts the samples in which it was unfair since it got the longest pulse.
	futile int
	// slack is the idle time that its pauses may still cause. Without any, it gets no long pause.
	slack time.Duration
}

// nextBacklog accounts for one sample. The debt grows from the first pulse on, so the time
// that it takes to find that pulses are futile is paid back.
func (l load) nextBacklog(target, busy float64, unfair bool, elapsed time.Duration) backlog {
	b := l.pace.backlog
	if l.pace.pause > 0 || busy > saturated {
		b.slack = clamp(b.slack+scale(elapsed, busy-saturated), minSlack, maxSlack)
	}
	if l.pace.pause == 0 || b.slack < 0 {
		return backlog{slack: b.slack}
	}
	// The debt is paid as the pause goes on, so it takes twice the longest pause to keep one going to its end.
	b.debt = clamp(b.debt+scale(elapsed, l.use/target-1), -maxCredit, 2*max(l.longest, elapsed))
	if b.long = b.long && b.debt > -maxCredit; b.long {
		return b
	}
	if l.pace.pause < maxPause {
		b.futile = 0
	} else if unfair {
		b.futile++
	}
	if b.debt = clamp(b.debt, 0, maxArrears); b.futile >= confirmSamples {
		b.long, b.futile = true, 0
	}
	return b
}

// length returns the length of the container's pauses, given the longest that it may have.
func (p pace) length(longest time.Duration) time.Duration {
	cycle := min(p.debt, longest).Truncate(cgroup.Period)
	if !p.long || cycle <= cgroup.Period {
		return scale(cgroup.Period, p.pause)
	}
	return cycle - min(scale(cycle, 1-maxPause), maxTurn)
}

// fairLevel returns the target of a container whose share is smaller. It is the level at which the
// active containers fill the card, if each gets its share or that level, whichever is more.
// On a fully booked card those with no share are left the tolerance between them.
func fairLevel(loads []load, paces []pace) float64 {
	level := 1.0
	// Each round takes out the shares above the level, which lowers it.
	for range len(loads) + 1 {
		left, below := 1.0, 0.0
		for i, l := range loads {
			switch {
			case paces[i].active == 0:
			case l.share >= level:
				left -= l.share
			default:
				below++
			}
		}
		if below == 0 {
			break
		}
		level = max(left, tolerance) / below
	}
	return level
}

func scale(d time.Duration, by float64) time.Duration { return time.Duration(float64(d) * by) }

func clamp(d, low, high time.Duration) time.Duration { return max(low, min(d, high)) }
