package card

import (
	"maps"
	"time"
)

// Meter is what a container has used of a card since the agent started. Its figures only grow, so
// a reader that looks now and then misses no sample. It outlives the container, and goes with the pod.
type Meter struct {
	PeakMiB int64
	// Busy is the time for which its kernels ran, out of the time for which the card's utilisation was Measured.
	Busy, Measured time.Duration
	// BusyAt is the time of the last sample in which it ran a kernel.
	BusyAt time.Time
}

type meterKey struct{ podUID, container string }

type meters struct {
	// byContainer is replaced, never modified.
	byContainer map[meterKey]Meter
	measured    time.Duration
}

// Meter returns the named container's meter.
func (s *State) Meter(podUID, container string) Meter {
	m := s.meters.byContainer[meterKey{podUID, container}]
	m.Measured = s.meters.measured
	return m
}

func (s *step) meterMemory() {
	s.updateMeters(func(m *Meter, c *container) { m.PeakMiB = max(m.PeakMiB, ceilMiB(sumBytes(c.processes))) })
}

func (s *step) meterCompute(elapsed time.Duration) {
	s.meters.measured += elapsed
	s.updateMeters(func(m *Meter, c *container) {
		if c.busy > 0 {
			m.Busy, m.BusyAt = m.Busy+time.Duration(c.busy*float64(elapsed)), s.Now
		}
	})
}

func (s *step) updateMeters(update func(*Meter, *container)) {
	next := make(map[meterKey]Meter, len(s.meters.byContainer))
	maps.Copy(next, s.meters.byContainer)
	maps.DeleteFunc(next, func(key meterKey, _ Meter) bool { return s.Pods.Pod(key.podUID) == nil })
	for i := range s.containers {
		c := &s.containers[i]
		key := meterKey{c.Pod.UID, c.Container}
		m := next[key]
		update(&m, c)
		next[key] = m
	}
	s.meters.byContainer = next
}
