package card

import (
	"testing"
	"time"
)

func TestAShareThatIsNotMetIsTold(t *testing.T) {
	for name, tc := range map[string]struct {
		// The neighbour runs beside a share of 90 that wants that much.
		neighbour program
		wants     int
		told      string
	}{
		"a queue that outlasts the longest pause": {busy(10, 3*time.Second), 100, "less than its compute share of 90%, because a neighbour's queued work runs through its pauses, which may not be longer than 10s"},
		"a queue in a pod with a probe":           {program{share: 10, wants: 100, ahead: time.Second, probeSeconds: 2}, 100, "longer than 1s"},
		"a neighbour with a policy of Warn":       {program{share: 10, wants: 100, policy: warn}, 100, "is not paused"},
		"a process outside Kubernetes":            {program{wants: 100, foreign: true}, 100, "processes that have no share"},
		"a share that is met":                     {busy(10, time.Second/2), 100, ""},
		"one that wants little":                   {program{share: 10, wants: 100, policy: warn}, 20, ""},
		"one that wants half, beside pauses":      {busy(10, time.Second/2), 50, ""},
		"one that is idle":                        {program{share: 10, wants: 100, policy: warn}, 0, ""},
		"a card with time left":                   {program{share: 10, wants: 40, policy: warn}, 40, ""},
	} {
		t.Run(name, func(t *testing.T) {
			m := newModel(tc.neighbour, program{share: 90, wants: tc.wants})
			changes := 0
			for range 180 {
				before := m.told(1)
				if m.run(time.Second); m.told(1) != before {
					changes++
				}
			}
			expectText(t, m.told(1), tc.told)
			expect(t, "changes of the message", changes, min(len(tc.told), 1))
			m.programs[0].wants = 0
			m.run(metFor + 2*time.Second)
			expectText(t, m.told(1), "")
		})
	}
}
