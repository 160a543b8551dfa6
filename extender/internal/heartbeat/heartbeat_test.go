package heartbeat

import (
	"slices"
	"testing"
	"time"

	testingclock "k8s.io/utils/clock/testing"
)

func TestWhenAnAgentIsFoundSilent(t *testing.T) {
	never := func(int) bool { return false }
	between := func(from, to int) func(int) bool {
		return func(second int) bool { return from <= second && second < to }
	}
	for name, tc := range map[string]struct {
		// Each says whether that is down in a given second. An agent that cannot renew tries again every 10 s.
		agent, watch, apiServer func(int) bool
		want                    []int
		reads                   int
	}{
		"a working agent costs no read":            {never, never, never, nil, 0},
		"one that restarts within a minute":        {between(100, 145), never, never, nil, 0},
		"one that dies is reported once":           {between(100, 1000), never, never, []int{180}, 2},
		"and again if it returns and dies":         {func(s int) bool { return between(100, 300)(s) || s > 400 }, never, never, []int{180, 480}, 4},
		"a watch that lags blames no agent":        {never, between(100, 300), never, nil, 3},
		"nor does an outage of the API server":     {never, never, between(100, 400), nil, 5},
		"nor one that ends just as a read is due":  {never, never, between(100, 209), nil, 2},
		"an agent that died during such an outage": {between(100, 1000), never, between(100, 209), []int{240}, 3},
	} {
		t.Run(name, func(t *testing.T) {
			clock := testingclock.NewFakePassiveClock(time.Unix(0, 0))
			m, stored := NewMonitor(clock), Lease{Name: "a", duration: 90 * time.Second}
			var silentAt []int
			var reads, renewAt int
			for second := range 600 {
				clock.SetTime(time.Unix(int64(second), 0))
				for _, overdue := range m.Overdue() {
					if reads++; tc.apiServer(second) {
						m.Failed(overdue)
					} else if m.Read(stored) {
						silentAt = append(silentAt, second)
						m.Reported(stored)
					}
				}
				switch {
				case second < renewAt || tc.agent(second):
				case tc.apiServer(second):
					renewAt = second + 10
				default:
					stored.Version, renewAt = stored.Version+1, second+30
				}
				if !tc.watch(second) && !tc.apiServer(second) {
					m.Set(stored)
				}
			}
			if !slices.Equal(silentAt, tc.want) || reads != tc.reads {
				t.Errorf("found silent at %v s after %d reads, want %v after %d", silentAt, reads, tc.want, tc.reads)
			}
		})
	}
}

func TestALeaseThatHasGoneIsForgotten(t *testing.T) {
	clock := testingclock.NewFakePassiveClock(time.Unix(0, 0))
	m := NewMonitor(clock)
	lease := func(name string) Lease { return Lease{Name: name, Version: 1, duration: time.Minute} }
	m.Replace([]Lease{lease("deleted"), lease("unlisted"), lease("kept")}, 1)
	m.Delete(lease("deleted"))
	clock.SetTime(time.Unix(60, 0))
	m.Replace([]Lease{lease("kept")}, 2)
	if got := m.Overdue(); !slices.Equal(got, []Lease{lease("kept")}) {
		t.Errorf("overdue: %v", got)
	}
}
