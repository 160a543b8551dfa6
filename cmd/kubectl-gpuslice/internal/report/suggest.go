package report

import (
	"time"

	"github.com/gpuslice/gpuslice/api/share"
)

// SuggestAfter is how long a pod is measured, by default, before its peak says what it needs. It covers a daily cycle.
const SuggestAfter = 24 * time.Hour

// A suggestion is a quarter above the peak, rounded up to these steps.
const memoryStepMiB, computeStepMilli = 256, 50

// Suggest fills in a smaller share for each container that has been measured since
// before the given time, and has never used more than half of its memory or compute.
func Suggest(rows []ShareRow, measuredBefore time.Time) {
	// A container has the same share of each of its cards, so the fullest decides.
	type container struct{ namespace, pod, name string }
	needs := map[container]share.Use{}
	for _, r := range rows {
		key := container{r.Namespace, r.Pod, r.Container}
		needs[key] = needs[key].Max(r.need(measuredBefore))
	}
	for i, r := range rows {
		need := needs[container{r.Namespace, r.Pod, r.Container}]
		need = share.Use{MemoryMiB: min(need.MemoryMiB, r.Booked.MemoryMiB), ComputeMilli: min(need.ComputeMilli, r.Booked.ComputeMilli)}
		if need != r.Booked {
			rows[i].Suggested = &need
		}
	}
}

// need is what the row books, unless its record shows that much less would do.
func (s ShareRow) need(measuredBefore time.Time) share.Use {
	need, r, f := s.Booked, s.Recorded, s.figures()
	// A container that has never held memory has not shown what it needs.
	if r == nil || r.Since.After(measuredBefore) || f.peakMiB == 0 {
		return need
	}
	// One that was refused, killed or paused wanted more than its peak shows.
	if f.refusals+f.kills == 0 && f.peakMiB <= need.MemoryMiB/2 {
		need.MemoryMiB = withHeadroom(f.peakMiB, memoryStepMiB)
	}
	if c := r.Compute; c != nil && f.throttledSeconds == 0 && c.PeakPercent*10 <= need.ComputeMilli/2 {
		need.ComputeMilli = withHeadroom(c.PeakPercent*10, computeStepMilli)
	}
	return need
}

func withHeadroom(peak, step int64) int64 { return max((peak*5/4+step-1)/step, 1) * step }
