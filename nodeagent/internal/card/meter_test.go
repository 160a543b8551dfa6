package card

import (
	"testing"
	"time"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/nodeagent/internal/gpu"
)

func TestMeter(t *testing.T) {
	for name, tc := range map[string]struct {
		// The container has held 100 MiB and run nothing when then begins.
		then func(*scenario)
		// Its BusyAt is left out, and checked against busyAfter.
		want      Meter
		busyAfter time.Duration
	}{
		"a peak of one sample stays": {
			then: func(s *scenario) {
				s.hold("a", 2, 50*share.MiB)
				s.tick(1)
				s.exit(2)
				s.tick(1)
			},
			want: Meter{PeakMiB: 150, Measured: 2 * time.Second},
		},
		"it outlives the processes": {
			then: func(s *scenario) { s.exit(1); s.tick(1) },
			want: Meter{PeakMiB: 100, Measured: time.Second},
		},
		"it goes with the pod": {
			then: func(s *scenario) { s.exit(1); s.pods.SetRunning(nil); s.tick(1) },
			want: Meter{Measured: time.Second},
		},
		"a quarter of four seconds, and then nothing": {
			then: func(s *scenario) {
				s.utilization.Activity = gpu.Activity{Busy: 1, ByPID: map[int]float64{1: .25, 9: .75}}
				s.tick(4)
				s.utilization.Activity = gpu.Activity{}
				s.tick(2)
			},
			want: Meter{PeakMiB: 100, Busy: time.Second, Measured: 6 * time.Second}, busyAfter: 4 * time.Second,
		},
		"a sample that fails measures nothing": {
			then: func(s *scenario) { s.utilization.Err = errDriver; s.tick(3) },
			want: Meter{PeakMiB: 100},
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScenario()
			s.run("a", share.Use{MemoryMiB: 500}, v1alpha1.Enforcement{})
			s.hold("a", 1, 100*share.MiB)
			s.tick(2)
			tc.want.Measured += s.state.Meter("a", "main").Measured
			if tc.busyAfter > 0 {
				tc.want.BusyAt = s.in.Now.Add(tc.busyAfter)
			}
			tc.then(s)
			if got := s.state.Meter("a", "main"); got != tc.want {
				t.Errorf("got %+v, want %+v", got, tc.want)
			}
		})
	}
}
