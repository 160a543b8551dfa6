package warden

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/nodeagent/internal/gpu"
	"github.com/gpuslice/gpuslice/nodeagent/internal/roster"
)

// Weaknesses returns each way in which a pod's share is held less firmly than it asked for.
func (w *Warden) Weaknesses(pod *roster.Pod) []string {
	if pod.Defect != "" {
		return []string{pod.Defect}
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	var all []string
	for _, container := range pod.Allocation.Containers {
		for _, grant := range container.Cards {
			c := w.cardByUUID(grant.UUID)
			if c == nil {
				all = append(all, fmt.Sprintf("card %s: the agent cannot reach it, so no limit is watched", grant.UUID))
				continue
			}
			// A container that has all of a card's memory has no neighbour to be kept from.
			if grant.MemoryMiB >= c.usableMiB() {
				continue
			}
			for _, why := range c.weaknesses(pod, container.Name) {
				all = append(all, fmt.Sprintf("container %q on card %s: %s", container.Name, grant.UUID, why))
			}
		}
	}
	slices.Sort(all)
	return slices.Compact(all)
}

func (c *card) weaknesses(pod *roster.Pod, container string) (all []string) {
	switch {
	case c.blind() != nil:
		all = append(all, "the card does not answer, so no limit is watched")
	case c.told.levels.Memory == v1alpha1.MemoryLevelNone:
		all = append(all, "the memory limit is not held, because the driver lists no processes")
	}
	wantsThrottle := pod.Limits.Enforcement.Compute != v1alpha1.ComputeWarn && pod.Grant(container, c.info.UUID).ComputeMilli > 0
	if why := c.cannotThrottle(); why != nil && wantsThrottle {
		all = append(all, fmt.Sprintf("compute is booked but not enforced, because %v", why))
	}
	for _, t := range c.tenants {
		if t.Pod.UID == pod.UID && t.Container == container && t.weakness != "" {
			all = append(all, t.weakness)
		}
	}
	return all
}

// reviewTenant works out the weaknesses that come from a tenant's own processes, and announces a change.
func (w *Warden) reviewTenant(t *tenant) {
	var all []string
	if errors.Is(t.charge.err, gpu.ErrNoLimit) {
		all = append(all, "the watchdog holds the memory limit, because none was set in the driver when the container started")
	} else if t.charge.err != nil {
		all = append(all, fmt.Sprintf("the watchdog holds the memory limit, because the driver's own fails: %v", t.charge.err))
	}
	if slices.ContainsFunc(t.processes, func(p *process) bool { return p.sample.Unmeasured }) {
		all = append(all, "the driver gives no memory figure for one of its processes, which is thus not counted")
	}
	if t.throttles() && t.usesMPS() {
		all = append(all, "compute is not enforced, because MPS processes are never paused")
	} else if t.pauseErr != nil {
		all = append(all, fmt.Sprintf("compute is not enforced, because pausing failed: %v", t.pauseErr))
	}
	if weakness := strings.Join(all, "; "); weakness != t.weakness {
		t.weakness = weakness
		w.Changed()
	}
}
