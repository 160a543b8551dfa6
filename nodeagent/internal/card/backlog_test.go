package card

import (
	"math"
	"slices"
	"testing"
	"time"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/nodeagent/internal/cgroup"
)

const settling, window = 20 * time.Second, 30 * time.Second

func busy(share int, ahead time.Duration) program {
	return program{share: share, wants: 100, ahead: ahead}
}

func besideMemoryOnly(share, neighbours int) []program {
	return append([]program{busy(share, 0)}, slices.Repeat([]program{busy(0, 0)}, neighbours)...)
}

// expectNear wants the first programs within 5 points of the given percentages.
func expectNear(t *testing.T, got []float64, want ...float64) {
	t.Helper()
	if !slices.EqualFunc(got[:len(want)], want, func(got, want float64) bool { return math.Abs(got-want) <= 5 }) {
		t.Errorf("got %.1f, want %v", got, want)
	}
}

func TestSharesHoldWherePulsesHaveNoEffect(t *testing.T) {
	const half = time.Second / 2
	for name, tc := range map[string]struct {
		programs []program
		want     []float64
	}{
		"the smaller queues 100 ms":      {[]program{busy(25, time.Second/10), busy(75, 0)}, []float64{25, 75}},
		"the smaller queues 500 ms":      {[]program{busy(25, half), busy(75, 0)}, []float64{25, 75}},
		"both queue a second":            {[]program{busy(25, time.Second), busy(75, time.Second)}, []float64{25, 75}},
		"unbooked time is not wasted":    {[]program{busy(10, half), busy(60, 0)}, []float64{40, 60}},
		"three that queue":               {[]program{busy(10, half), busy(30, half), busy(60, half)}, []float64{10, 30, 60}},
		"one queues and one does not":    {[]program{busy(20, half), busy(20, 0), busy(60, 0)}, []float64{20, 20, 60}},
		"100 beside one with no compute": {besideMemoryOnly(100, 1), []float64{100}},
		"100 beside five":                {besideMemoryOnly(100, 5), []float64{100}},
		"100 beside twenty":              {besideMemoryOnly(100, 20), []float64{100}},
		"100 beside forty":               {besideMemoryOnly(100, 40), []float64{100}},
		"50 beside ten":                  {besideMemoryOnly(50, 10), []float64{50, 5}},
	} {
		t.Run(name, func(t *testing.T) {
			for _, lag := range []int{0, 5} {
				m := newModel(tc.programs...)
				m.lag = lag
				m.run(settling)
				for range 3 {
					expectNear(t, m.run(window), tc.want...)
				}
				for i, p := range m.programs {
					if expectText(t, m.told(i), ""); p.longest >= cgroup.MaxPause {
						t.Errorf("program %d was paused for %v", i, p.longest)
					}
				}
			}
		})
	}
}

func TestAQueueIsHeldFromTheFirstHalfMinute(t *testing.T) {
	expectNear(t, newModel(busy(25, time.Second/2), busy(75, 0)).run(window), 25, 75)
}

func TestAQueueIsHeldWhateverTheSampling(t *testing.T) {
	for name, change := range map[string]func(*model){
		"one process in each sample": func(m *model) { m.coarse = true },
		"a short interval":           func(m *model) { m.in.Interval = time.Second / 5 },
		"a long interval":            func(m *model) { m.in.Interval = 3 * time.Second },
	} {
		t.Run(name, func(t *testing.T) {
			m := newModel(busy(25, time.Second/2), busy(75, 0))
			change(m)
			m.run(window)
			expectNear(t, m.run(2*window), 25, 75)
		})
	}
}

func TestPausesStayShortWhereThatIsEnough(t *testing.T) {
	m := newModel(busy(10, 0), busy(30, 0), busy(60, 0))
	m.run(4 * window)
	for i, p := range m.programs {
		if p.longest >= cgroup.Period {
			t.Errorf("program %d was paused for %v", i, p.longest)
		}
	}
}

func TestLongPausesLeaveTheCardBusyBesideALightNeighbour(t *testing.T) {
	m := newModel(busy(25, time.Second/2), program{share: 75, wants: 10})
	if got := m.run(4 * window); got[0]+got[1] < 90 || got[1] < 9.9 {
		t.Errorf("got %.1f, want the light one served and the card over 90", got)
	}
}

func TestALongPauseEndsWhenItsReasonDoes(t *testing.T) {
	for name, change := range map[string]func(*model){
		"the neighbour rests":   func(m *model) { m.programs[1].wants = 0 },
		"the neighbour leaves":  func(m *model) { m.programs[1].wants = 0; m.exit(2) },
		"the process is killed": func(m *model) { m.hold("0", 1, 2*share.MiB) },
	} {
		m := newModel(busy(0, time.Second), busy(100, 0))
		if m.run(window); m.programs[0].length < cgroup.MaxPause-cgroup.Period {
			t.Fatalf("%s: pauses last %v, want the longest", name, m.programs[0].length)
		}
		change(m)
		if m.run(2 * time.Second); m.programs[0].length >= cgroup.Period {
			t.Errorf("%s: pauses still last %v", name, m.programs[0].length)
		}
	}
}

func TestNoPauseOutlastsAProbe(t *testing.T) {
	probed := busy(25, time.Second)
	probed.probeSeconds = 1
	m := newModel(probed, busy(75, 0))
	if m.run(window); m.programs[0].longest != 450*time.Millisecond {
		t.Errorf("paused for %v, want just under half of the probe's second", m.programs[0].longest)
	}
}
