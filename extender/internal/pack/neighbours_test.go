package pack

import (
	"fmt"
	"slices"
	"testing"

	"github.com/gpuslice/gpuslice/api/share"
)

// holding returns a card of 1000 MiB with these shares on it.
func holding(tenure Tenure, shares ...share.Share) Card {
	c := Card{Model: "T4", UsableMiB: 1000}
	for _, s := range shares {
		c.Book(s.On(c.UsableMiB), tenure)
	}
	return c
}

// fill places each demand in turn, and returns where they went, as in "0/2" for the third card of the first node.
func fill(placer *Placer, nodes []*Node, demands ...*Demand) (places []string) {
	for _, d := range demands {
		placer.Observe(d)
		at := choice(placer, d, nodes)
		if at < 0 {
			places = append(places, "nowhere")
			continue
		}
		placement, _ := placer.Place(d, nodes[at])
		nodes[at] = nodes[at].With(placement)
		places = append(places, fmt.Sprint(at, "/", cardsOf(placement)))
	}
	return places
}

func TestPodsThatBookNoComputeKeepApartFromThoseThatBookMostOfIt(t *testing.T) {
	computing := func(percent int64) share.Share {
		return share.Share{Cards: 1, MemoryMiB: 100, Compute: fraction(percent, 100)}
	}
	empty, server, trainer := holding(Fixed), mib(200), computing(100)
	preferred := holding(Fixed, trainer)
	preferred.Model = "A10"
	tests := map[string]struct {
		nodes []*Node
		pod   pod
		want  string
	}{
		"a server comes to a trainer":   {[]*Node{node(holding(Fixed, trainer), empty)}, apps(server), "0/1"},
		"a trainer comes to a server":   {[]*Node{node(holding(Fixed, server), empty)}, apps(trainer), "0/1"},
		"the choice is another node":    {[]*Node{node(holding(Fixed, trainer)), node(empty)}, apps(server), "1/0"},
		"several book the compute":      {[]*Node{node(holding(Fixed, computing(40), computing(40)), holding(Fixed, percent(70)))}, apps(server), "0/1"},
		"the new pod tips the balance":  {[]*Node{node(holding(Fixed, mib(100), computing(50)), holding(Fixed, computing(25), computing(25)))}, apps(computing(30)), "0/1"},
		"there is no choice":            {[]*Node{node(holding(Fixed, trainer))}, apps(server), "0/0"},
		"its own preference goes first": {[]*Node{node(empty, preferred)}, apps(server).preferring("A10"), "0/1"},
	}
	for name, tt := range tests {
		for _, strategy := range strategies {
			t.Run(name+"/"+string(strategy), func(t *testing.T) {
				if got := fill(newPlacer(t, strategy), slices.Clone(tt.nodes), tt.pod.demand()); got[0] != tt.want {
					t.Errorf("placed on %s, want %s", got[0], tt.want)
				}
			})
		}
	}
}

func TestPackGathersPodsThatBookNoCompute(t *testing.T) {
	// Both cards have the same memory free, and only the first has yet to spare time for such a pod.
	nodes := []*Node{node(holding(Fixed, share.Share{Cards: 1, MemoryMiB: 300, Compute: fraction(1, 100)}), holding(Fixed, mib(300)))}
	if got := fill(newPlacer(t, Pack), nodes, apps(mib(200)).demand()); got[0] != "0/1" {
		t.Errorf("placed on %s, want 0/1", got[0])
	}
}

func TestPackFillsTheGapsOfASmallFleetBeforeItOpensACard(t *testing.T) {
	const t4MiB, gib = 14910, 1024
	placer, half := newPlacer(t, Pack), Card{Model: "T4", UsableMiB: t4MiB}
	empty := half
	half.Book(percent(50).On(t4MiB), Fixed)
	observe(placer, 2, asking(percent(50), 0))
	got := fill(placer, []*Node{node(half, half, empty, empty)},
		asking(mib(4*gib), 0), asking(mib(4*gib), 0), asking(mib(8*gib), 0), asking(percent(100), 0))
	if want := []string{"0/0", "0/1", "0/2", "0/3"}; !slices.Equal(got, want) {
		t.Errorf("placed on %v, want %v", got, want)
	}
}

func TestPackKeepsPodsThatCanBeEvictedApartFromThoseThatStay(t *testing.T) {
	var nodes []*Node
	for tenure := range tenures {
		nodes = append(nodes, node(holding(tenure, percent(100)), holding(tenure, percent(100)), holding(tenure)))
	}
	// One placer answers all, so an answer that it remembered for another tenure would show.
	placer := newPlacer(t, Pack)
	for tenure := range tenures {
		if got := choice(placer, asking(percent(50), 0).WithTenure(tenure), nodes); got != int(tenure) {
			t.Errorf("a pod of tenure %d joins those of tenure %d", tenure, got)
		}
	}
}

func TestAPodThatLeavesTakesItsTraceWithIt(t *testing.T) {
	before := node(holding(Fixed, percent(25)))
	placement, _ := newPlacer(t, Pack).Place(asking(mib(100), 0).WithTenure(Borrowed), before)
	if after := before.With(placement).Without(placement); after.state != before.state {
		t.Errorf("the card is %+v, and was %+v", after.cards[0], before.cards[0])
	}
}
