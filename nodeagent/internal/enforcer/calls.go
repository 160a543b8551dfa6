package enforcer

import (
	"errors"
	"fmt"
	"os"

	"github.com/gpuslice/gpuslice/nodeagent/internal/card"
	"github.com/gpuslice/gpuslice/nodeagent/internal/cgroup"
	"github.com/gpuslice/gpuslice/nodeagent/internal/gpu"
)

// call makes the driver call that an action asks for. It may never return; Step keeps the deadline.
func (w *worker) call(action card.Action) card.Sample {
	if probe, ok := action.(card.Probe); ok {
		return w.probe(probe)
	}
	device := *w.device.Load()
	switch a := action.(type) {
	case card.ListProcesses:
		return w.listProcesses(device)
	case card.ReadUtilization:
		activity, err := device.Activity(a.After)
		return card.Utilization{Activity: activity, Err: err}
	case card.ReadCharges:
		charges := card.Charges{}
		for id, dir := range a {
			bytes, err := device.Charged(dir)
			charges[id] = card.Charge{Bytes: bytes, Err: err}
		}
		return charges
	case card.SetLimit:
		err := device.SetLimit(a.CgroupDir, a.Bytes)
		if err != nil {
			w.config.Log.Error(err, "The driver took no limit", "index", w.index, "cgroup", a.CgroupDir)
		}
		return card.LimitResult{SetLimit: a, Err: err}
	case card.MoveLimits:
		return w.moveLimits(device, a)
	default:
		panic(fmt.Sprintf("unknown action %T", action))
	}
}

func (w *worker) probe(p card.Probe) card.ProbeResult {
	device, info, err := w.driver.Card(w.index)
	if err != nil {
		return card.ProbeResult{Err: err}
	}
	// As process 1 the agent is outside the node's pid namespace, and the driver's lists are silently empty.
	info.ListsProcesses = info.ListsProcesses && os.Getpid() != 1
	result := card.ProbeResult{Info: info, PauseErr: w.config.Cgroups.CanPause(), TriedLimits: info.UUID != p.SkipLimitsOf}
	if result.TriedLimits {
		result.LimitsErr = w.tryLimit(device, info)
	}
	if w.config.Gate {
		result.DriverVersion = w.driver.Version()
		result.KeptSelfTest = w.config.SelfTest.Kept(info.UUID, result.DriverVersion)
	}
	w.device.Store(&device)
	return result
}

// tryLimit sets a limit on an empty cgroup, and reads it back.
func (w *worker) tryLimit(device gpu.Card, info gpu.Info) error {
	if info.MIG || info.TotalBytes == 0 {
		return gpu.ErrUnsupported
	}
	// Most drivers lack the calls, which shows without making a cgroup.
	if _, err := device.Charged("/"); errors.Is(err, gpu.ErrUnsupported) {
		return err
	}
	return w.config.Cgroups.Scratch(func(dir string) error {
		if err := device.SetLimit(dir, info.TotalBytes-info.ReservedBytes); err != nil {
			return err
		}
		_, err := device.Charged(dir)
		return err
	})
}

// listProcesses lists the card's processes, and keeps a handle on each for as long as it is listed.
func (w *worker) listProcesses(device gpu.Card) (list card.ProcessList) {
	listed, err := device.Processes()
	if err != nil {
		return card.ProcessList{Err: err}
	}
	before := w.handles
	w.handles = make(map[int]*cgroup.Process, len(listed))
	for _, p := range listed {
		if int64(p.PID) == w.selfTestPID.Load() {
			continue
		}
		handle, known := before[p.PID]
		if known && handle.Alive() {
			delete(before, p.PID)
		} else if handle, err = w.config.Cgroups.Find(p.PID); err != nil && known {
			continue // It has just ended, and must not be counted as foreign.
		}
		if handle != nil {
			w.handles[p.PID] = handle
		}
		list.Processes = append(list.Processes, card.Process{Process: p, Handle: handle})
	}
	for _, handle := range before {
		handle.Close()
	}
	return list
}
