package enforcer

import (
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/nodeagent/internal/card"
	"github.com/gpuslice/gpuslice/nodeagent/internal/gpu"
	"github.com/gpuslice/gpuslice/nodeagent/internal/podstore"
)

func TestACardIsCalledLostOnlyOnTheDriversWord(t *testing.T) {
	found := func(uuid string) card.Sample {
		return card.ProbeResult{Info: gpu.Info{UUID: uuid, TotalBytes: 1 << 30}}
	}
	lost, failing := card.ProbeResult{Err: gpu.ErrLost}, card.ProbeResult{Err: errors.New("unknown error")}
	for name, tc := range map[string]struct {
		cards     [][]card.Sample
		driverErr error
		want      string
		unknown   bool
	}{
		"it answers":                      {cards: [][]card.Sample{{found("GPU-a")}}},
		"it fails in another way":         {cards: [][]card.Sample{{found("GPU-a"), failing}}},
		"it has reported an error":        {cards: [][]card.Sample{{found("GPU-a"), card.Fault{UUID: "GPU-a", Xid: 48}}}},
		"its neighbour is lost":           {cards: [][]card.Sample{{found("GPU-a")}, {lost}}},
		"it was lost and has returned":    {cards: [][]card.Sample{{found("GPU-a"), lost, found("GPU-a")}}},
		"it is lost":                      {cards: [][]card.Sample{{found("GPU-a"), lost}}, want: "card GPU-a is lost:"},
		"it was lost before the agent":    {cards: [][]card.Sample{{lost}, {found("GPU-b")}}, want: "card GPU-a is lost or gone:"},
		"the cards have other UUIDs":      {cards: [][]card.Sample{{found("GPU-b")}}, want: "card GPU-a has gone:"},
		"the node has no card any more":   {want: "card GPU-a has gone:"},
		"a card has never given its UUID": {cards: [][]card.Sample{{failing}, {found("GPU-b")}}, unknown: true},
		"the driver cannot be opened":     {driverErr: errors.New("no library"), unknown: true},
	} {
		t.Run(name, func(t *testing.T) {
			e := &Enforcer{listed: true, driverErr: tc.driverErr}
			for _, samples := range tc.cards {
				var state card.State
				for _, sample := range samples {
					state, _ = card.Step(state, card.Input{Now: time.Unix(1, 0), Sample: sample, Pods: podstore.New().Snapshot()})
				}
				w := &worker{}
				w.state.Store(&state)
				e.workers = append(e.workers, w)
			}
			pod := podstore.PodState{Current: []string{"main"}, Pod: &podstore.Pod{Allocation: share.Allocation{Containers: []share.ContainerAllocation{
				{Name: "main", Cards: []share.Grant{{UUID: "GPU-a"}}},
				{Name: "finished-init", Cards: []share.Grant{{UUID: "GPU-z"}}},
			}}}}
			all, known := e.Snapshot().LostCards(pod)
			if got := strings.Join(all, "; "); known == tc.unknown || len(all) > 1 || !strings.HasPrefix(got, tc.want) || (got == "") != (tc.want == "") {
				t.Errorf("got %q (known: %v), want %q (known: %v)", got, known, tc.want, !tc.unknown)
			}
		})
	}
}
