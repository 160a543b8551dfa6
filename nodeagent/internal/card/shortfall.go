package card

import (
	"cmp"
	"fmt"
	"time"

	"github.com/gpuslice/gpuslice/nodeagent/internal/gpu"
)

const (
	// A pod is told once its container has seemed shortBy under its share for graceFor, in which pauses settle,
	// and has then been so for shortFor. That is withdrawn after metFor, so that it causes few writes.
	shortBy                    = 0.05
	graceFor, shortFor, metFor = 10 * time.Second, 20 * time.Second, time.Minute
	// meanOver is the time constant of a mean use. It evens out the longest pause.
	meanOver = 10 * time.Second
	// hungry is how much of the busiest neighbouring process's time a container gets if it always has work.
	// The driver deals time in turn, so one that gets much less has asked for less.
	hungry = 0.75
)

// shortfall tracks whether a container gets less compute than it booked, for a reason that pauses cannot mend.
type shortfall struct {
	// cause is what its pod has been told, if anything.
	cause string
	// short is how long it has seemed short without a break, and missed the card time that it went without after the grace.
	short, missed time.Duration
	// met is the time since a shortfall was last confirmed.
	met time.Duration
}

// rival is what one user of a card takes: a container, or all processes that have no share.
type rival struct {
	perProcess float64
	// unheld says why it is still over its share, if it is.
	unheld string
}

// trackShortfalls follows each utilisation sample, once the containers have their new use and pace.
func (s *step) trackShortfalls(activity gpu.Activity, elapsed time.Duration) {
	weight := min(elapsed.Seconds()/meanOver.Seconds(), 1)
	foreign, foreignProcesses := activity.Busy, len(activity.ByPID)
	var rivals []rival
	for i := range s.containers {
		c := &s.containers[i]
		c.meanBusy += weight * (c.busy - c.meanBusy)
		rivals = append(rivals, rival{perProcess: c.meanBusy / float64(len(c.processes)), unheld: s.whyUnheld(c)})
		for _, p := range c.processes {
			if use, ran := activity.ByPID[p.PID]; ran {
				foreign, foreignProcesses = foreign-use, foreignProcesses-1
			}
		}
	}
	if s.foreignBusy += weight * (foreign - s.foreignBusy); s.foreignBusy > shortBy {
		rivals = append(rivals, rival{s.foreignBusy / float64(max(foreignProcesses, 1)), "processes that have no share use the card, and are never paused"})
	}

	for i := range s.containers {
		c := &s.containers[i]
		cause := ""
		if activity.Busy > saturated && c.pace.active > 0 && c.pace.pause == 0 && c.meanBusy < c.share()-shortBy {
			cause = shortfallCause(c.meanBusy, rivals)
		}
		c.shortfall = c.shortfall.next(cause, c.share()-c.busy, elapsed)
	}
}

func (s *step) whyUnheld(c *container) string {
	switch longest := s.longestPause(c); {
	case c.meanBusy <= c.share():
		return ""
	case longest == 0 || c.pauseErr != nil:
		return "a neighbour that is over its share is not paused: it uses MPS, is terminating, has a policy of Warn, or cannot be frozen"
	case c.pace.long && c.pace.debt >= longest-s.Interval:
		return fmt.Sprintf("a neighbour's queued work runs through its pauses, which may not be longer than %v", longest)
	case c.pace.pause > 0:
		return "pausing its neighbours does not free enough time"
	default:
		return ""
	}
}

// shortfallCause returns why a container that is under its share gets no more, or nothing if it may not want more.
func shortfallCause(use float64, rivals []rival) (cause string) {
	largest := 0.0
	for _, r := range rivals {
		if use < hungry*r.perProcess {
			return ""
		}
		if r.unheld != "" && r.perProcess > largest {
			cause, largest = r.unheld, r.perProcess
		}
	}
	return cause
}

// next accounts for one sample. A mean lags, so what it suggests is checked against the samples that follow.
func (f shortfall) next(cause string, missing float64, elapsed time.Duration) shortfall {
	if f.short, f.met = f.short+elapsed, f.met+elapsed; f.short > graceFor {
		f.missed += scale(elapsed, missing)
	}
	switch {
	case cause != "" && f.short < graceFor+shortFor:
		return f
	case cause != "" && f.missed > scale(shortFor, shortBy):
		return shortfall{cause: cmp.Or(f.cause, cause)}
	case f.met < metFor:
		return shortfall{cause: f.cause, met: f.met}
	default:
		return shortfall{}
	}
}
