package card

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/gpuslice/gpuslice/nodeagent/internal/cgroup"
)

// job is a container on a model card.
type job struct {
	share, wants float64
	exempt       bool
}

// timeSlice returns each job's part of a card that is dealt round robin among those that are not paused.
func timeSlice(jobs []job, paces []pace) (uses []float64) {
	const steps = 200
	uses = make([]float64, len(jobs))
	for step := range steps {
		var running []int
		for i, j := range jobs {
			if j.wants > 0 && float64(step) >= paces[i].pause*steps {
				running = append(running, i)
			}
		}
		slices.SortFunc(running, func(a, b int) int { return int(1000 * (jobs[a].wants - jobs[b].wants)) })
		left := 1.0
		for n, i := range running {
			got := min(jobs[i].wants, left/float64(len(running)-n))
			uses[i], left = uses[i]+got/steps, left-got
		}
	}
	return uses
}

// settle runs the loop with samples that are a step late and off by up to noise, and returns the later steps' means.
func settle(jobs []job, paces []pace, noise float64) (uses, pauses []float64) {
	const warmUp, steps = 30, 60
	random := rand.New(rand.NewPCG(1, 2))
	uses, pauses = make([]float64, len(jobs)), make([]float64, len(jobs))
	before := timeSlice(jobs, paces)
	for step := range warmUp + steps {
		now := timeSlice(jobs, paces)
		loads, busy := make([]load, len(jobs)), 0.0
		for i, j := range jobs {
			use := (before[i] + now[i]) / 2
			busy += use
			loads[i] = load{share: j.share, use: use * (1 + noise*(2*random.Float64()-1)), longest: cgroup.MaxPause, pace: paces[i]}
			if j.exempt {
				loads[i].longest = 0
			}
			if step >= warmUp {
				uses[i], pauses[i] = uses[i]+now[i]/steps, pauses[i]+paces[i].pause/steps
			}
		}
		before = now
		copy(paces, throttle(busy, time.Second, loads))
	}
	return uses, pauses
}

func TestBusyContainersSettleAtTheirShares(t *testing.T) {
	for name, tc := range map[string]struct {
		jobs []job
		want []float64
	}{
		"a quarter and three":         {[]job{{share: .25, wants: 1}, {share: .75, wants: 1}}, []float64{.25, .75}},
		"three of different sizes":    {[]job{{share: .1, wants: 1}, {share: .3, wants: 1}, {share: .6, wants: 1}}, []float64{.1, .3, .6}},
		"unbooked time is not wasted": {[]job{{share: .1, wants: 1}, {share: .6, wants: 1}}, []float64{.4, .6}},
		"no share gets what is left":  {[]job{{wants: 1}, {share: .8, wants: 1}}, []float64{.2, .8}},
	} {
		for _, noise := range []float64{0, .15} {
			uses, _ := settle(tc.jobs, make([]pace, len(tc.jobs)), noise)
			if !slices.EqualFunc(uses, tc.want, func(got, want float64) bool { return math.Abs(got-want) < .04 }) {
				t.Errorf("%s, with noise %v: got %.2f, want %.2f", name, noise, uses, tc.want)
			}
		}
	}
}

func TestSharesAreNearlyReachedInFourSamples(t *testing.T) {
	jobs, paces := []job{{share: .25, wants: 1}, {share: .75, wants: 1}}, make([]pace, 2)
	for range 4 {
		uses := timeSlice(jobs, paces)
		paces = throttle(1, time.Second, []load{{share: .25, use: uses[0], longest: cgroup.MaxPause, pace: paces[0]}, {share: .75, use: uses[1], pace: paces[1]}})
	}
	if uses := timeSlice(jobs, paces); uses[0] > .29 {
		t.Errorf("got %.2f, want the first under 0.29", uses)
	}
}

func TestNobodyIsPausedForNothing(t *testing.T) {
	for name, jobs := range map[string][]job{
		"alone":                      {{share: .25, wants: 1}},
		"beside an idle neighbour":   {{share: .25, wants: 1}, {share: .75}},
		"on a card with time left":   {{share: .25, wants: .6}, {share: .75, wants: .2}},
		"when all have their shares": {{share: .25, wants: 1}, {share: .25, wants: 1}},
		"equals on a full card":      slices.Repeat([]job{{share: .125, wants: 1}}, 8),
		"for one that has no share":  {{share: .25, wants: 1}, {wants: .1}},
		"when exempt":                {{share: .25, wants: 1, exempt: true}, {share: .75, wants: 1}},
	} {
		if _, pauses := settle(jobs, make([]pace, len(jobs)), .1); slices.Max(pauses) > 0 {
			t.Errorf("%s: paused for %.2f", name, pauses)
		}
	}
}

func TestALightNeighbourLeavesTheCardBusy(t *testing.T) {
	uses, _ := settle([]job{{share: .25, wants: 1}, {share: .75, wants: .1}}, make([]pace, 2), 0)
	if uses[0]+uses[1] < .9 || uses[1] < .099 {
		t.Errorf("got %.3f, want the light one served and the card over 0.9", uses)
	}
}

func TestThePauseEndsSoonAfterTheNeighbourRests(t *testing.T) {
	paces := make([]pace, 2)
	settle([]job{{share: .05, wants: 1}, {share: .95, wants: 1}}, paces, 0)
	if paces[0].pause < .8 || paces[0].pause > maxPause {
		t.Fatalf("paused for %v, want nearly %v", paces[0].pause, maxPause)
	}
	for range activeSamples {
		use := 1 - paces[0].pause
		paces = throttle(use, time.Second, []load{{share: .05, use: use, longest: cgroup.MaxPause, pace: paces[0]}, {share: .95, pace: paces[1]}})
	}
	if paces[0].pause != 0 {
		t.Errorf("still paused for %v", paces[0].pause)
	}
}
