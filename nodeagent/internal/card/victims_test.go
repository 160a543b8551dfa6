package card

import (
	"testing"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/api/v1alpha1"
)

func TestTheProcessWhoseGrowthPassedTheLimitIsKilledFirst(t *testing.T) {
	// Each sample holds MiB by pid. The limit is 400 MiB.
	type sample = map[int]uint64
	for name, tc := range map[string]struct {
		samples []sample
		killed  []int
	}{
		"a newcomer takes too much":                 {[]sample{{1: 300}, {1: 300, 2: 130}}, []int{2}},
		"a newcomer with a lower pid":               {[]sample{{9: 300}, {9: 300, 2: 130}}, []int{2}},
		"a newcomer grows over several samples":     {[]sample{{1: 300}, {1: 300, 2: 90}, {1: 300, 2: 101}}, []int{2}},
		"the established one grows":                 {[]sample{{1: 300}, {1: 300, 2: 90}, {1: 320, 2: 90}}, []int{1}},
		"an older and smaller one grows":            {[]sample{{1: 50, 2: 300}, {1: 110, 2: 300}}, []int{1}},
		"both grow, and either explains it":         {[]sample{{1: 300}, {1: 370, 2: 40}}, []int{2}},
		"a runaway beside a small newcomer":         {[]sample{{1: 300}, {1: 900, 2: 20}}, []int{1}},
		"one shrinks as another grows":              {[]sample{{1: 350, 2: 10}, {1: 300, 2: 110}}, []int{2}},
		"several newcomers, and one is not enough":  {[]sample{{1: 300}, {1: 300, 2: 70, 3: 90, 4: 80}}, []int{3, 4}},
		"a second newcomer after the first is dead": {[]sample{{1: 300}, {1: 300, 2: 130}, {1: 300, 2: 130, 3: 130}}, []int{2, 3}},
		"no earlier sample, as after a restart":     {[]sample{{1: 300, 2: 130}}, []int{2}},
	} {
		s := newScenario()
		s.run("a", share.Use{MemoryMiB: 400}, v1alpha1.Enforcement{})
		for _, sample := range tc.samples {
			for pid, mib := range sample {
				s.hold("a", pid, mib*share.MiB)
			}
			s.tick(1)
		}
		var killed []int
		for _, kill := range only[Kill](s.actions) {
			killed = append(killed, kill.Process.PID)
		}
		expect(t, name, killed, tc.killed)
	}
}
