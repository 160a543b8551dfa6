package main

import (
	"cmp"
	"math/rand/v2"
	"slices"
	"time"
)

const sliceMicros = int64(sliceLength / time.Microsecond)

// sample is nvmlProcessUtilizationSample_t.
type sample struct {
	PID                          uint32
	_                            uint32
	Micros                       uint64
	SM, Memory, Encoder, Decoder uint32
}

// sampledUntil is the end of the last whole sample period, as a slice number.
func (m *machine) sampledUntil() int64 {
	return cmp.Or(m.dealt, sliceAt(time.Now())) / periodSlices * periodSlices
}

// between is the used slices from number from up to, and without, number to.
func (t *timeline) between(from, to int64) []usedSlice {
	index := func(number int64) int {
		i, _ := slices.BinarySearchFunc(t.runs, number, func(s usedSlice, n int64) int { return cmp.Compare(s.number, n) })
		return i
	}
	return t.runs[index(min(from, to)):index(to)]
}

func percent(part int, whole int64) uint32 { return uint32((int64(part)*100 + whole/2) / whole) }

func utilizationRates(m *machine, c *card, _ request) answer {
	if c.MIG {
		return refuse(notSupported)
	}
	to := m.sampledUntil()
	busy := percent(len(c.between(to-periodSlices, to)), periodSlices)
	return value([]uint32{busy, busy / 2})
}

// processUtilization gives one sample for each process that ran in the sample
// periods since the caller's timestamp: its mean over all of them.
func processUtilization(m *machine, c *card, r request) answer {
	if c.MIG {
		return refuse(notSupported)
	}
	to := m.sampledUntil()
	from := max(int64(r.A)/sliceMicros/periodSlices*periodSlices, to-keptSlices)
	ran := map[*workload]int{}
	for period := from; period < to; period += periodSlices {
		runs := c.between(period, period+periodSlices)
		if c.CoarseSamples && len(runs) > 0 {
			seen := rand.New(rand.NewPCG(uint64(period), 0)).IntN(len(runs))
			ran[runs[seen].by] += len(runs)
			continue
		}
		for _, run := range runs {
			ran[run.by]++
		}
	}
	var samples []sample
	for w, count := range ran {
		// Unlike the process lists, samples keep a pid that the caller cannot see.
		pid, _ := w.pidFor(r.caller)
		if busy := percent(count, to-from); busy > 0 {
			samples = append(samples, sample{PID: uint32(pid), Micros: uint64(to * sliceMicros), SM: busy, Memory: busy / 2})
		}
	}
	if len(samples) == 0 {
		return refuse(notFound)
	}
	slices.SortFunc(samples, func(a, b sample) int { return cmp.Compare(a.PID, b.PID) })
	if c.GarbageSamples {
		first := samples[0]
		samples = append(samples, sample{}, sample{PID: first.PID, Micros: first.Micros, SM: 37100})
		if r.A > 0 {
			samples = append(samples, sample{PID: first.PID, Micros: r.A - 1, SM: 100})
		}
	}
	return value(samples)
}
