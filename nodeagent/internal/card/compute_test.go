package card

import (
	"testing"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/nodeagent/internal/gpu"
	"github.com/gpuslice/gpuslice/nodeagent/internal/podstore"
)

func TestPauses(t *testing.T) {
	use := func(small, large float64) func(*scenario) {
		return func(s *scenario) {
			s.utilization.Activity = gpu.Activity{Busy: small + large, ByPID: map[int]float64{1: small, 2: large}}
		}
	}
	for name, tc := range map[string]struct {
		policy v1alpha1.Enforcement
		// Shares of 25 and 75 use half of the card each. given changes that before six samples, and then after them.
		given, then func(*scenario)
		paused      []string
		reasons     []podstore.Reason
	}{
		"over its share beside one that is short": {paused: []string{"small"}},
		"at its share":                      {given: use(.25, .75)},
		"beside an idle neighbour":          {given: use(1, 0)},
		"on a card with time left":          {given: use(.5, .3)},
		"a policy of Warn":                  {policy: warn, reasons: []podstore.Reason{podstore.ComputeExceeded}},
		"an MPS client":                     {given: func(s *scenario) { s.list.Processes[0].MPS = true }},
		"an MPS server":                     {given: func(s *scenario) { s.handles[1].Name = mpsServer }},
		"read-only cgroups":                 {given: func(s *scenario) { s.probe.PauseErr = errDriver }},
		"the neighbour leaves":              {then: func(s *scenario) { s.exit(2); s.tick(1) }},
		"one empty sample":                  {then: func(s *scenario) { s.utilization.ByPID = nil; s.tick(1) }, paused: []string{"small"}},
		"no utilisation for five intervals": {then: func(s *scenario) { s.hangs = is[ReadUtilization]; s.tick(5) }, paused: []string{"small"}},
		"no utilisation for six":            {then: func(s *scenario) { s.hangs = is[ReadUtilization]; s.tick(6) }},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScenario()
			s.run("small", share.Use{MemoryMiB: 1, ComputeMilli: 250}, tc.policy)
			s.run("large", share.Use{MemoryMiB: 1, ComputeMilli: 750}, v1alpha1.Enforcement{})
			s.hold("small", 1, 1)
			s.hold("large", 2, 1)
			if use(.5, .5)(s); tc.given != nil {
				tc.given(s)
			}
			if s.tick(6); tc.then != nil {
				tc.then(s)
			}
			var paused []string
			if sets := only[SetPauses](s.actions); len(sets) > 0 {
				for _, pause := range sets[len(sets)-1] {
					paused = append(paused, pause.Pod.Name)
				}
			}
			expect(t, "paused", paused, tc.paused)
			expect(t, "incidents", s.reasons(), tc.reasons)
		})
	}
}
