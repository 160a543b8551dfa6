package card

import (
	"time"

	"github.com/gpuslice/gpuslice/nodeagent/internal/cgroup"
	"github.com/gpuslice/gpuslice/nodeagent/internal/gpu"
	"github.com/gpuslice/gpuslice/nodeagent/internal/podstore"
)

// Sample is something that was observed: a tick, an event, or the result of an Action.
type Sample interface{ apply(*step) }

type (
	// Tick says that the sampling interval has passed.
	Tick struct{}
	// Fault is a fault of this card or, if it has no UUID, perhaps of another.
	Fault gpu.Fault
	// ContainerStarting is a container whose first process is held back until Deadline at the latest.
	ContainerStarting struct {
		podstore.Container
		CgroupDir string
		Deadline  time.Time
	}

	// ProbeResult answers Probe.
	ProbeResult struct {
		Info gpu.Info
		Err  error
		// LimitsErr is why the driver took no limit, if TriedLimits is set. PauseErr is why processes cannot be paused.
		TriedLimits         bool
		LimitsErr, PauseErr error
	}
	// ProcessList answers ListProcesses.
	ProcessList struct {
		Processes []Process
		Err       error
	}
	// Utilization answers ReadUtilization.
	Utilization struct {
		gpu.Activity
		Err error
	}
	// Charges answers ReadCharges, by container ID.
	Charges map[string]Charge
	// LimitResult answers SetLimit.
	LimitResult struct {
		SetLimit
		Err error
	}
	// KillResult answers Kill.
	KillResult struct {
		Kill
		Err error
	}
	// PauseResult says that pausing a container has begun to fail, or works again.
	PauseResult struct {
		ContainerID string
		Err         error
	}
)

// Process is a process that holds the card.
type Process struct {
	gpu.Process
	// Handle is the same pointer for as long as the process lives. It is nil if the agent cannot see the process.
	Handle *cgroup.Process
}

// Charge is the memory that the driver counts against a cgroup's limit.
type Charge struct {
	Bytes uint64
	Err   error
}
