package warden

import (
	"errors"
	"fmt"
	"maps"
	"time"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/nodeagent/internal/cgroup"
	"github.com/gpuslice/gpuslice/nodeagent/internal/enforce"
	"github.com/gpuslice/gpuslice/nodeagent/internal/gpu"
	"github.com/gpuslice/gpuslice/nodeagent/internal/roster"
)

const (
	// Foreign memory is rounded up to foreignStepMiB, and a peak stands for
	// foreignHold, so that a restless process doesn't keep the API server busy.
	foreignStepMiB = 64
	foreignHold    = time.Minute
	// mpsServer is the name of NVIDIA's MPS server, as the kernel shortens it.
	mpsServer = "nvidia-cuda-mps"
)

// process is a process on one card.
type process struct {
	*cgroup.Process
	sample gpu.Process
	// killed is set while it frees its memory, which no sibling should die for.
	killed bool
}

// tenant is a share container on one card.
type tenant struct {
	roster.Claim
	processes []*process
	// warned is set from the time an overrun was reported until it ends.
	warned bool
	charge chargeCheck

	use  float64
	pace enforce.Pace
	// pauseErr is why its last pause failed.
	pauseErr error
	// weakness is what its owner was last told.
	weakness string
}

func (t *tenant) bytes() (sum uint64) {
	for _, p := range t.processes {
		sum += p.sample.Bytes
	}
	return sum
}

func (t *tenant) kills() bool { return t.Pod.Limits.Enforcement.Memory != v1alpha1.MemoryWarn }

// sample asks a card for its processes and its utilisation.
func (w *Warden) sample(c *card) {
	if c.device == nil || !c.info.ListsProcesses {
		return
	}
	device := c.device
	w.ask(&c.memory, func() func() {
		listed, err := device.Processes()
		return func() {
			defer w.review(c)
			if err != nil {
				c.fail(err)
				return
			}
			c.err, c.failures, c.sampledAt = nil, 0, time.Now()
			w.attribute(c, listed)
			for _, t := range c.tenants {
				w.holdMemory(c, t)
				w.reviewTenant(t)
			}
			w.checkCharges(c)
		}
	})
	if c.info.SamplesProcesses {
		w.sampleActivity(c)
	}
}

// attribute sorts a card's processes into tenants and foreign memory.
func (w *Warden) attribute(c *card, listed []gpu.Process) {
	for _, t := range c.tenants {
		t.processes = t.processes[:0]
	}
	before := c.processes
	c.processes, c.usedBytes = make(map[int]*process, len(listed)), 0
	var foreign uint64
	for _, sample := range listed {
		c.usedBytes += sample.Bytes
		p := before[sample.PID]
		if p != nil && p.Alive() {
			delete(before, sample.PID)
		} else if found, err := w.Cgroups.Find(sample.PID); err == nil {
			p = &process{Process: found}
		} else {
			// Either a process that was known has just ended, or this one is out of the agent's sight.
			if p == nil {
				foreign += sample.Bytes
			}
			continue
		}
		p.sample, c.processes[sample.PID] = sample, p
		if t := w.tenantOf(c, p.Owner); t != nil {
			t.processes = append(t.processes, p)
		} else {
			foreign += sample.Bytes
		}
	}
	for _, p := range before {
		p.Close()
	}
	maps.DeleteFunc(c.tenants, func(_ string, t *tenant) bool { return len(t.processes) == 0 })
	if w.synced() {
		c.setForeign(foreign)
	}
}

func (w *Warden) tenantOf(c *card, owner cgroup.Owner) *tenant {
	claim, found := w.Roster.Claim(owner.PodUID, owner.ContainerID, c.info.UUID)
	if !found {
		return nil
	}
	t := c.tenants[owner.ContainerID]
	if t == nil {
		t = &tenant{}
		c.tenants[owner.ContainerID] = t
	}
	t.Claim = claim
	return t
}

func (c *card) setForeign(bytes uint64) {
	mib := min((ceilMiB(bytes)+foreignStepMiB-1)/foreignStepMiB*foreignStepMiB, c.usableMiB())
	if mib >= c.foreignMiB || mib == 0 || time.Since(c.foreignAt) > foreignHold {
		c.foreignMiB, c.foreignAt = mib, time.Now()
	}
	c.settled = true
}

// ceilMiB rounds up, so that a use past a limit never reads as equal to it.
func ceilMiB(bytes uint64) int64 { return int64((bytes + share.MiB - 1) / share.MiB) }

// holdMemory acts on a tenant that is past its limit, or should not be there at all.
func (w *Warden) holdMemory(c *card, t *tenant) {
	var holders []enforce.Holder
	var used uint64
	for _, p := range t.processes {
		switch {
		case p.killed:
		case t.Refusal != nil:
			w.kill(c, t, p, roster.Refused, t.Refusal.Error())
		default:
			holders = append(holders, enforce.Holder{PID: p.PID, Bytes: p.sample.Bytes})
			used += p.sample.Bytes
		}
	}
	victims := enforce.Victims(holders, uint64(t.MemoryMiB)*share.MiB)
	if len(victims) == 0 {
		t.warned = false
		return
	}
	overrun := func(victim enforce.Holder) string {
		text := fmt.Sprintf("it used %d MiB of GPU memory", ceilMiB(victim.Bytes))
		if victim.Bytes != used {
			text += fmt.Sprintf(", of the container's %d MiB", ceilMiB(used))
		}
		if t.MemoryMiB == 0 {
			return fmt.Sprintf("%s, on card %s, which the container was not given", text, c.info.UUID)
		}
		return fmt.Sprintf("%s, and the limit is %d MiB on card %s", text, t.MemoryMiB, c.info.UUID)
	}
	if !t.kills() {
		w.warn(t, c.processes[victims[0].PID], overrun(victims[0])+"; the policy is to warn only")
		return
	}
	for _, victim := range victims {
		w.kill(c, t, c.processes[victim.PID], roster.MemoryKilled, overrun(victim))
	}
}

func (w *Warden) kill(c *card, t *tenant, p *process, reason roster.Reason, why string) {
	switch err := p.Kill(); {
	case errors.Is(err, cgroup.ErrGone):
		// If it has only moved, the next sample finds it anew.
		delete(c.processes, p.PID)
		p.Close()
	case err != nil:
		w.warn(t, p, fmt.Sprintf("%s; killing it failed: %v", why, err))
	default:
		p.killed = true
		c.kills++
		w.tally(t.Claim).Kills++
		w.Report(roster.Incident{Pod: t.Pod, Reason: reason, Message: fmt.Sprintf("Killed process %v in container %q: %s", p, t.Container, why)})
	}
}

func (w *Warden) warn(t *tenant, p *process, why string) {
	if !t.warned {
		t.warned = true
		w.Report(roster.Incident{Pod: t.Pod, Reason: roster.MemoryExceeded, Message: fmt.Sprintf("Process %v in container %q is past its share: %s", p, t.Container, why)})
	}
}
