package card

import (
	"github.com/gpuslice/gpuslice/nodeagent/internal/cgroup"
	"github.com/gpuslice/gpuslice/nodeagent/internal/gpu"
	"github.com/gpuslice/gpuslice/nodeagent/internal/podstore"
)

// Action is something that the caller of Step must do.
type Action interface{ action() }

type (
	// Probe asks what the card is and can do. It also tries a driver limit, unless the card's UUID is SkipLimitsOf.
	Probe struct{ SkipLimitsOf string }
	// ListProcesses asks for the card's processes and their memory.
	ListProcesses struct{}
	// ReadUtilization asks who used the card after the cursor.
	ReadUtilization struct{ After gpu.Cursor }
	// ReadCharges asks what the driver charges to each cgroup folder. The keys are container IDs.
	ReadCharges map[string]string
	// SetLimit sets the driver's limit on a container's cgroup.
	SetLimit struct {
		CgroupDir string
		Bytes     uint64
	}
	// Kill ends a process.
	Kill struct {
		podstore.Assignment
		Process *cgroup.Process
		Reason  podstore.Reason
		Why     string
	}
	// SetPauses replaces all of the card's pauses.
	SetPauses []Pause
	// Report tells a pod's owner.
	Report podstore.Incident
	// Publish says that the card's status or a container's weaknesses have changed.
	Publish struct{}
)

// Pause asks for a container's processes to be paused for a part of the time.
type Pause struct {
	podstore.Assignment
	Processes []*cgroup.Process
	Part      float64
	// Failing is set if the container's last PauseResult was an error.
	Failing bool
}

func (Probe) action()           {}
func (ListProcesses) action()   {}
func (ReadUtilization) action() {}
func (ReadCharges) action()     {}
func (SetLimit) action()        {}
func (Kill) action()            {}
func (SetPauses) action()       {}
func (Report) action()          {}
func (Publish) action()         {}
