package card

import (
	"fmt"
	"maps"
	"slices"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/nodeagent/internal/podstore"
)

// fitSamples is how many lists in a row must show a container within a smaller limit, once its gate or
// the driver has that. An allocation that was under way shows by then, and so does a use that comes and goes.
const fitSamples = 3

// The watchdog holds a container to what is booked for it, which during a resize is the larger of the two
// sizes. This file moves the limit in the gate or the driver to the target, and finds when that is done.

type (
	// MoveLimits changes the limits, in MiB, that running containers have in their gates or in the driver. The keys are container IDs.
	MoveLimits map[string]int64
	// MovedLimits answers MoveLimits.
	MovedLimits struct {
		MoveLimits
		Errs map[string]error
	}
)

func (MoveLimits) action() {}

// moved is the last limit that a resized container was given.
type moved struct {
	mib int64
	err error
	// fits counts the lists since, in which it was within that limit.
	fits int
}

// Progress is how far one revision of a pod's allocation has come on a card.
type Progress struct {
	Revision int64
	// Reason and Detail are those of a share.ResizeStatus.
	Reason, Detail string
}

// Progress returns how far a pod's resize has come. It is the zero value until the card has looked at the pod.
func (s *State) Progress(podUID string) Progress { return s.progress[podUID] }

// resize brings the limits of the resized containers in line with their pods. listed says that their use has just been sampled.
func (s *step) resize(listed bool) {
	pods := s.Pods.Resized()
	if len(pods)+len(s.progress) == 0 {
		return
	}
	before, due := s.State, MoveLimits{}
	s.moved, s.progress = map[string]moved{}, map[string]Progress{}
	for _, pod := range pods {
		// Without NRI, a container can hold memory before the API server has named it.
		for _, c := range s.containers {
			if c.Pod.UID == pod.UID {
				pod.Containers[c.id] = c.Container
			}
		}
		progress := Progress{Revision: pod.Allocation.Revision, Reason: share.ResizeDone}
		for _, id := range slices.Sorted(maps.Keys(pod.Containers)) {
			m := before.moved[id]
			reason, detail := s.resizeContainer(pod, id, &m, listed, due)
			if s.moved[id] = m; reason != share.ResizeDone && progress.Detail == "" {
				progress.Reason, progress.Detail = reason, detail
			}
		}
		s.progress[pod.UID] = progress
		if was := before.progress[pod.UID]; was.Revision != progress.Revision || was.Reason != progress.Reason {
			s.do(Publish{})
		}
	}
	if len(due) > 0 {
		s.start(callSetLimit, CallTimeout, due)
	}
}

// resizeContainer adds a container to due if its limit is not what it should be, and returns how far it has come.
func (s *step) resizeContainer(pod podstore.Resized, id string, m *moved, listed bool, due MoveLimits) (reason, detail string) {
	name := pod.Containers[id]
	booked, target := pod.Grant(name, s.info.UUID).MemoryMiB, pod.Target(name, s.info.UUID).MemoryMiB
	if booked == 0 {
		return share.ResizeDone, ""
	}
	var used int64
	if c := find(s.containers, id); c != nil {
		used = ceilMiB(sumBytes(c.processes))
	}
	want, inUse := target, target < booked && used > target
	if inUse {
		want = booked
	}
	if m.mib != want || m.err != nil {
		due[id], m.fits = want, 0
	} else if listed {
		m.fits = min(m.fits+1, fitSamples)
	}
	switch {
	case inUse:
		return share.ResizeInUse, fmt.Sprintf("container %s used %d MiB on card %s, and keeps its limit of %d MiB until it uses at most %d MiB",
			name, used, s.info.UUID, booked, target)
	case m.err != nil:
		return share.ResizeError, fmt.Sprintf("container %s has not taken its limit of %d MiB on card %s: %v", name, want, s.info.UUID, m.err)
	case m.mib != want || target < booked && m.fits < fitSamples:
		return share.ResizeApplying, ""
	}
	return share.ResizeDone, ""
}

func (r MovedLimits) apply(s *step) {
	s.finish(callSetLimit)
	s.moved = maps.Clone(s.moved)
	for id, mib := range r.MoveLimits {
		if _, known := s.moved[id]; known {
			s.moved[id] = moved{mib: mib, err: r.Errs[id]}
		}
	}
	// What has failed is tried again at the next list.
	if len(r.Errs) == 0 {
		s.resize(false)
	}
}

// resizeStarting covers a container that was created before its pod's resize, and starts after it.
func (s *step) resizeStarting(id string) {
	if s.Pods.Synced() {
		s.moved = maps.Clone(s.moved)
		delete(s.moved, id)
		s.resize(false)
	}
}
