package warden

import (
	"errors"
	"fmt"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/nodeagent/internal/gpu"
	"github.com/gpuslice/gpuslice/nodeagent/internal/roster"
)

// errUncharged is the failure of a driver that takes a limit on a cgroup and then looks at another.
var errUncharged = errors.New("it accepts a limit but charges nothing to it; enable the dmem or misc controller down to the containers' cgroups, and restart the agent")

// chargeCheck is the state of the proof that the driver's limit holds a tenant.
type chargeCheck struct {
	proven bool
	// doubts counts the checks that failed. One may only have raced with an allocation.
	doubts int
	// err is why the limit does not hold.
	err error
}

// tryLimits returns why a card holds no limits for cgroups, or nil if it takes one.
func (w *Warden) tryLimits(device gpu.Card, info gpu.Info) error {
	if info.MIG || info.TotalBytes == 0 {
		return gpu.ErrUnsupported
	}
	// Most drivers lack the calls, which shows without making a cgroup.
	if _, err := device.Charged("/"); errors.Is(err, gpu.ErrUnsupported) {
		return err
	}
	return w.Cgroups.Scratch(func(dir string) error {
		if err := device.SetLimit(dir, info.TotalBytes-info.ReservedBytes); err != nil {
			return err
		}
		_, err := device.Charged(dir)
		return err
	})
}

// Limit sets the driver's limits for a container that is about to run its first process, on the cards that take them.
// Where one fails the watchdog still holds the share, and the pod is told.
func (w *Warden) Limit(c roster.Container, pid int) {
	if c.Pod.Limits.Enforcement.Memory == v1alpha1.MemoryWarn {
		return
	}
	for _, grant := range c.Pod.Allocation.Grants(c.Name) {
		var device gpu.Card
		w.locked(func() {
			if card := w.cardByUUID(grant.UUID); card != nil && card.noLimits == nil {
				device = card.device
			}
		})
		if device == nil {
			continue
		}
		if err := w.limit(device, c.ID, pid, grant); err != nil {
			w.Log.Error(err, "The driver took no limit", "namespace", c.Pod.Namespace, "pod", c.Pod.Name, "container", c.Name, "card", grant.UUID)
		}
	}
}

func (w *Warden) limit(device gpu.Card, containerID string, pid int, grant share.Grant) error {
	first, err := w.Cgroups.Find(pid)
	if err != nil {
		return err
	}
	defer first.Close()
	if first.ContainerID != containerID {
		return fmt.Errorf("process %d is not in the container's cgroup", pid)
	}
	return device.SetLimit(first.LimitDir, uint64(grant.MemoryMiB)*share.MiB)
}

// checkCharges asks the driver, once for each tenant that holds memory, whether it charges that memory to a limit.
func (w *Warden) checkCharges(c *card) {
	if c.noLimits != nil || !w.hooked {
		return
	}
	dirs := map[*tenant]string{}
	for _, t := range c.tenants {
		if t.kills() && !t.charge.proven && t.charge.err == nil && t.bytes() > 0 {
			dirs[t] = t.processes[0].LimitDir
		}
	}
	if len(dirs) == 0 {
		return
	}
	device := c.device
	w.ask(&c.charge, func() func() {
		results := map[*tenant]error{}
		for t, dir := range dirs {
			charged, err := device.Charged(dir)
			if err == nil && charged == 0 {
				err = errUncharged
			}
			results[t] = err
		}
		return func() {
			for t, err := range results {
				t.charge.proven = err == nil
				if t.charge.doubts++; err != nil && t.charge.doubts >= maxFailures {
					t.charge.err = err
				}
				if errors.Is(t.charge.err, errUncharged) {
					w.distrustLimits(c)
				}
			}
		}
	})
}

// distrustLimits leaves a card to the watchdog, with all of its tenants that were promised the driver's limit.
func (w *Warden) distrustLimits(c *card) {
	c.noLimits = errUncharged
	for _, t := range c.tenants {
		if t.kills() && !t.charge.proven {
			t.charge.err = errUncharged
		}
	}
	w.review(c)
}
