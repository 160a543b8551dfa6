package enforcer

import (
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/nodeagent/internal/card"
	"github.com/gpuslice/gpuslice/nodeagent/internal/podstore"
)

// Snapshot is what the Enforcer knew at one moment.
type Snapshot struct {
	DriverVersion string
	// DriverErr is why the driver cannot be used.
	DriverErr error
	Cards     []v1alpha1.Card
	// States holds the cards that have answered, by UUID.
	States map[string]*card.State
	Totals map[ContainerKey]Totals
	// Probed is set once every card's first probe has returned, and Settled once enough is known to publish.
	Probed, Settled bool
	// These count the cards that have never given their UUID: those that are lost, and the others.
	lostUnidentified, unidentified int
}

// ContainerKey names a container across its restarts.
type ContainerKey struct{ PodUID, Name string }

// Totals is what has been done to a container since the agent started.
type Totals struct {
	Kills     int
	Throttled time.Duration
	// Refusals and Unchecked count allocations, since each of its gates started.
	Refusals, Unchecked uint64
}

// Snapshot never waits for the driver.
func (e *Enforcer) Snapshot() Snapshot {
	e.mu.Lock()
	defer e.mu.Unlock()
	s := Snapshot{
		DriverVersion: e.version, DriverErr: e.driverErr, States: map[string]*card.State{}, Totals: maps.Clone(e.totals),
		Probed: e.listed, Settled: e.listed || time.Since(e.started) > card.CallTimeout,
	}
	for i, w := range e.workers {
		state := w.state.Load()
		status := state.Status
		status.Index = int32(i)
		if len(e.distances) == len(e.workers) {
			status.Distances = e.distances[i]
		}
		switch {
		case status.UUID != "":
			s.States[status.UUID] = state
		case state.Lost():
			s.lostUnidentified++
		default:
			s.unidentified++
		}
		s.Cards, s.Probed, s.Settled = append(s.Cards, status), s.Probed && state.Probed, s.Settled && state.Settled
	}
	return s
}

// Weaknesses returns each way in which a pod's share is enforced less than it asked for.
func (s Snapshot) Weaknesses(pod *podstore.Pod) (all []string) {
	if pod.Defect != "" {
		return []string{pod.Defect}
	}
	for _, container := range pod.Allocation.Containers {
		for _, grant := range container.Cards {
			state := s.States[grant.UUID]
			if state == nil {
				all = append(all, fmt.Sprintf("card %s: the agent cannot reach it, so no limit is watched", grant.UUID))
				continue
			}
			for _, why := range state.Weaknesses(pod, container.Name) {
				all = append(all, fmt.Sprintf("container %q on card %s: %s", container.Name, grant.UUID, why))
			}
		}
	}
	slices.Sort(all)
	return slices.Compact(all)
}
