package warden

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/nodeagent/internal/cgroup"
	"github.com/gpuslice/gpuslice/nodeagent/internal/enforce"
	"github.com/gpuslice/gpuslice/nodeagent/internal/gpu"
	"github.com/gpuslice/gpuslice/nodeagent/internal/roster"
)

const (
	// warnAfter is the number of unfair samples in a row that a policy of Warn reports.
	warnAfter = 5
	// staleAfter is the number of intervals for which pauses outlive their sample.
	staleAfter = 5
)

func (w *Warden) sampleActivity(c *card) {
	device, cursor := c.device, c.cursor
	w.ask(&c.activity, func() func() {
		activity, err := device.Activity(cursor)
		return func() {
			if errors.Is(err, gpu.ErrUnsupported) {
				c.info.SamplesProcesses = false
				w.review(c)
			}
			if err != nil {
				return
			}
			c.busy, c.cursor = activity.Busy, activity.Next
			// Some cards sample only once a second, so one of the agent's intervals can miss them.
			if c.skipped = activity.Busy > 0 && len(activity.ByPID) == 0 && !c.skipped; !c.skipped {
				w.holdCompute(c, activity)
			}
		}
	})
}

func (w *Warden) holdCompute(c *card, activity gpu.Activity) {
	tenants := slices.Collect(maps.Values(c.tenants))
	loads := make([]enforce.Load, len(tenants))
	for i, t := range tenants {
		t.use = 0
		for _, p := range t.processes {
			t.use += activity.ByPID[p.PID]
		}
		loads[i] = enforce.Load{
			Share: float64(t.ComputeMilli) / share.WholeCompute, Use: t.use, Pace: t.pace,
			Exempt: !t.throttles() || t.Terminating || t.usesMPS() || c.noPause != nil,
		}
	}
	for i, pace := range enforce.Throttle(activity.Busy, loads) {
		t := tenants[i]
		if t.pace = pace; pace.Crowding == warnAfter && !t.throttles() {
			w.Report(roster.Incident{Pod: t.Pod, Reason: roster.ComputeExceeded, Message: fmt.Sprintf(
				"Container %q uses %.0f%% of card %s while a neighbour is under its share; its own share is %g%%, and the policy is to warn only",
				t.Container, t.use*100, c.info.UUID, float64(t.ComputeMilli)/10)})
		}
	}
	c.pacedAt = time.Now()
	w.orderPauses(c)
}

func (t *tenant) throttles() bool { return t.Pod.Limits.Enforcement.Compute != v1alpha1.ComputeWarn }

// usesMPS reports whether pausing the tenant could hang the other clients of an MPS server.
func (t *tenant) usesMPS() bool {
	return slices.ContainsFunc(t.processes, func(p *process) bool { return p.sample.MPS || p.Name == mpsServer })
}

// dropStalePauses ends the pauses on a card that has stopped telling its utilisation.
func (w *Warden) dropStalePauses(c *card) {
	if c.pausing && time.Since(c.pacedAt) > staleAfter*w.Interval {
		for _, t := range c.tenants {
			t.pace = enforce.Pace{}
		}
		w.orderPauses(c)
	}
}

// orderPauses passes on all cards' pauses, after those of one card were decided.
// A container that is paused for several cards gets the longest of the pauses.
func (w *Warden) orderPauses(decided *card) {
	was := decided.pausing
	decided.pausing = false
	for _, t := range decided.tenants {
		decided.pausing = decided.pausing || t.pace.Pause > 0
	}
	if !was && !decided.pausing {
		return
	}
	orders := map[string]cgroup.Order{}
	for _, c := range w.cards {
		for id, t := range c.tenants {
			if t.pace.Pause == 0 {
				continue
			}
			order := orders[id]
			order.Part, order.Report = max(order.Part, t.pace.Pause), w.pauseReport(t)
			for _, p := range t.processes {
				order.Processes = append(order.Processes, p.Process)
			}
			orders[id] = order
		}
	}
	w.pulser.Set(slices.Collect(maps.Values(orders)))
}

func (w *Warden) pauseReport(t *tenant) func(time.Duration, error) {
	return func(paused time.Duration, err error) {
		w.locked(func() {
			w.tally(t.Claim).Throttled += paused
			t.pauseErr = err
		})
	}
}
