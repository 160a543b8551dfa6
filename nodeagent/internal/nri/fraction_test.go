package nri

import (
	"errors"
	"testing"

	"github.com/containerd/nri/pkg/api"
	"github.com/google/go-cmp/cmp"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/nodeagent/internal/podstore"
)

// The fractions of one share, where the whole card shows and where only the share does.
const ofCard, ofShare = "0.20097656", "0.82828011"

// nodeAt returns a node whose card is at the level, and a container for it.
func nodeAt(t *testing.T, level v1alpha1.MemoryLevel) (*node, podstore.Container) {
	n := newNode(t)
	n.Fraction = func(_ podstore.Container, gets func(v1alpha1.MemoryLevel) bool) string {
		if gets(level) {
			return ofShare
		}
		return ofCard
	}
	return n, podstore.Container{Pod: n.podOf(sandbox("a")), ID: "id", Name: "main"}
}

// expanded is a container as the kubelet sends it. It has numbers of its own that look like the fraction.
func expanded(told string) *api.Container {
	return &api.Container{
		Args: []string{"sh", "-c", "vllm --gpu-memory-utilization=" + told + " --lr=" + ofCard + "1", "1" + ofCard},
		Env:  []string{share.MemoryFractionVariable + "=" + told, "OPT=-Dfraction=" + told, "OTHER=0.2"},
	}
}

func TestTheFractionIsThatOfTheLevelReallyGiven(t *testing.T) {
	for name, tc := range map[string]struct {
		level      v1alpha1.MemoryLevel
		gated      bool
		told, want string
	}{
		"the gate":                          {v1alpha1.MemoryLevelGate, true, ofCard, ofShare},
		"a gate that was declined":          {v1alpha1.MemoryLevelGate, false, ofCard, ofCard},
		"the driver's limit":                {v1alpha1.MemoryLevelDriver, false, ofShare, ofShare},
		"a driver that has lost its limits": {v1alpha1.MemoryLevelWatchdog, false, ofShare, ofCard},
		"a driver that has regained them":   {v1alpha1.MemoryLevelDriver, false, ofCard, ofShare},
	} {
		t.Run(name, func(t *testing.T) {
			n, c := nodeAt(t, tc.level)
			ctr, adjustment := expanded(tc.told), &api.ContainerAdjustment{}
			n.correctFraction(c, ctr, tc.gated, adjustment)
			if tc.told == tc.want {
				if len(adjustment.Env)+len(adjustment.Args) > 0 {
					t.Errorf("a right fraction was changed: %v", adjustment)
				}
				return
			}
			var env []string
			for _, variable := range adjustment.Env {
				env = append(env, variable.ToOCI())
			}
			want := expanded(tc.want)
			if diff := cmp.Diff([][]string{want.Args, want.Env[:2]}, [][]string{adjustment.Args[1:], env}); diff != "" {
				t.Errorf("(-want +got):\n%s", diff)
			}
		})
	}
}

func TestAPodOfAnEarlierReleaseGetsTheGateUnlessItsArgumentsAreSizedForTheCard(t *testing.T) {
	unused := &api.Container{Args: []string{"python", "--lr=0.24261"}, Env: []string{share.MemoryFractionVariable + "=0.2426"}}
	for ctr, want := range map[*api.Container]error{expanded("0.2426"): errOldFraction, unused: nil, expanded("1"): nil, expanded(ofCard): nil, {}: nil} {
		if got := canBeResized(ctr); !errors.Is(got, want) {
			t.Errorf("%v: got %v, want %v", ctr, got, want)
		}
	}
	n, c := nodeAt(t, v1alpha1.MemoryLevelGate)
	adjustment := &api.ContainerAdjustment{}
	if n.correctFraction(c, expanded("1"), true, adjustment); len(adjustment.Args) > 0 || len(adjustment.Env) != 1 {
		t.Errorf("a number that may be the user's own was replaced: %v", adjustment)
	}
}

func TestAContainerSizedForALimitThatTheDriverRefusesStartsAgainWithTheCardsFraction(t *testing.T) {
	for name, ctr := range map[string]*api.Container{
		"expanded by the kubelet": expanded(ofShare),
		"expanded by a shell":     {Args: []string{"sh", "-c", "vllm $" + share.MemoryFractionVariable}, Env: []string{share.MemoryFractionVariable + "=" + ofShare}},
	} {
		n, c := nodeAt(t, v1alpha1.MemoryLevelDriver)
		if err := n.withoutLimit(c, ctr); !errors.Is(err, errNoLimit) {
			t.Errorf("%s: its start gives %v", name, err)
		}
		adjustment := &api.ContainerAdjustment{}
		if n.correctFraction(c, ctr, false, adjustment); len(adjustment.Env) == 0 || adjustment.Env[0].Value != ofCard {
			t.Errorf("%s: the next one is told %v", name, adjustment.Env)
		}
	}
	n, c := nodeAt(t, v1alpha1.MemoryLevelDriver)
	if err := n.withoutLimit(c, &api.Container{Env: []string{share.MemoryFractionVariable + "=" + ofShare}}); err != nil {
		t.Errorf("one that makes no use of the fraction: %v", err)
	}
}
