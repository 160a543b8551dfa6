package cgroup

import (
	"os"
	"slices"
	"testing"
	"testing/synctest"
	"time"
)

func TestAContainerOnSeveralCardsGetsTheLongestPause(t *testing.T) {
	throttler, first, second := NewThrottler(nil), &Process{PID: 1}, &Process{PID: 2}
	throttler.Set(0, map[string]Order{"a": {Processes: []*Process{first}, Part: .6}})
	throttler.Set(1, map[string]Order{"a": {Processes: []*Process{second}, Part: .2}})
	if got := throttler.merged(); len(got) != 1 || got[0].Part != .6 || len(got[0].Processes) != 2 {
		t.Errorf("on both cards: %+v", got)
	}
	throttler.Set(0, nil)
	if got := throttler.merged(); len(got) != 1 || got[0].Part != .2 || got[0].Processes[0] != second {
		t.Errorf("on the second alone: %+v", got)
	}
}

func TestPulsesStartTogetherAndEndThawed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var pulses []pulse
		var got []time.Duration
		for _, part := range []float64{.2, .9} {
			f := (&Tree{}).freezerAt(t.TempDir())
			must(t, os.WriteFile(f.file, nil, 0o600))
			pulses = append(pulses, pulse{freezers: []freezer{f}, Order: Order{Part: part, Report: func(paused time.Duration, err error) {
				if state, _ := os.ReadFile(f.file); err != nil || string(state) != f.thawed {
					t.Errorf("the freezer is left at %q (%v)", state, err)
				}
				got = append(got, paused)
			}}})
		}
		tick(pulses)
		if want := []time.Duration{20 * time.Millisecond, 90 * time.Millisecond}; !slices.Equal(got, want) {
			t.Errorf("paused for %v, want %v", got, want)
		}
	})
}
