package pack

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/gpuslice/gpuslice/api/share"
)

// choice returns the index of the node that a placer prefers.
func choice(p *Placer, d *Demand, nodes []*Node) int {
	p.Refresh(slices.Values(nodes))
	best, top := -1, Evaluation{}
	for i, n := range nodes {
		if v := p.Evaluate(d, n); !v.Refused() && (best < 0 || v.Compare(top) > 0) {
			best, top = i, v
		}
	}
	return best
}

func observe(p *Placer, times int, mix ...*Demand) {
	for range times {
		for _, d := range mix {
			p.Observe(d)
		}
	}
}

// filled returns a card of 1000 MiB with this percent of its memory and its compute booked.
func filled(memoryPercent, computePercent int64) Card {
	return Card{Model: "T4", UsableMiB: 1000, Booked: share.Use{MemoryMiB: 10 * memoryPercent, ComputeMilli: 10 * computePercent}}
}

func asking(s share.Share, cores int64) *Demand {
	return NewDemand(new(apps(s).limits), nil, Host{CPUMilli: 1000 * cores})
}

func withCores(n *Node, cores int64) *Node {
	return NewNode(n.cards, Host{CPUMilli: 1000 * cores, MemoryMiB: n.host.MemoryMiB})
}

func TestPackKeepsRoomForThePodsThatItHasSeen(t *testing.T) {
	empty, a10 := filled(0, 0), Card{Model: "A10", UsableMiB: 1000}
	tests := map[string]struct {
		seen      []*Demand
		pod       *Demand
		bad, good *Node
	}{
		"a gap that a common share fills": {
			seen: []*Demand{asking(percent(30), 0), asking(percent(70), 0)}, pod: asking(percent(20), 0),
			bad: node(filled(70, 70)), good: node(filled(50, 50)),
		},
		"a model that some pods need": {
			seen: []*Demand{apps(percent(100)).models("A10").demand(), asking(percent(100), 0)}, pod: asking(percent(100), 0),
			bad: node(a10), good: node(empty),
		},
		"a card large enough for large shares": {
			seen: []*Demand{asking(mib(3000), 0), asking(mib(900), 0)}, pod: asking(mib(900), 0),
			bad: node(card(3000, 0)), good: node(card(1000, 0)),
		},
		"a node for a pod of several cards": {
			seen: []*Demand{asking(on(2, percent(100)), 0)}, pod: asking(percent(100), 0),
			bad: node(empty, empty), good: node(empty, empty, empty),
		},
		"an empty node, before it has seen anything": {
			pod: asking(percent(100), 0),
			bad: node(empty, empty), good: node(empty, filled(100, 100)),
		},
		"CPU for the cards that are left": {
			seen: []*Demand{asking(percent(100), 8)}, pod: NewDemand(nil, nil, Host{CPUMilli: 8000}),
			bad: withCores(node(empty), 8), good: withCores(node(empty), 16),
		},
		"compute beside the memory that is left": {
			pod: asking(share.Share{Cards: 1, MemoryMiB: 100, Compute: fraction(2, 5)}, 0),
			bad: node(filled(10, 60)), good: node(filled(60, 10)),
		},
	}
	for name, tt := range tests {
		t.Run(name, func(t *testing.T) {
			placer := newPlacer(t, Pack)
			observe(placer, 50, tt.seen...)
			rest := slices.Repeat([]*Node{node(empty)}, 4)
			placer.Refresh(slices.Values(append(rest, tt.bad, tt.good)))
			if bad, good := placer.Evaluate(tt.pod, tt.bad), placer.Evaluate(tt.pod, tt.good); good.Refused() || bad.Refused() || good.Score <= bad.Score {
				t.Errorf("the node to use scores %v (%s), and the node to keep %v (%s)", good.Score, good, bad.Score, bad)
			}
		})
	}
}

func TestPackForgetsAWorkloadThatHasEnded(t *testing.T) {
	placer, anywhere := newPlacer(t, Pack), asking(percent(100), 0)
	nodes := []*Node{node(Card{Model: "A10", UsableMiB: 1000}), node(Card{Model: "T4", UsableMiB: 1000})}
	observe(placer, 3*historyLength, apps(percent(100)).models("A10").demand())
	if got := choice(placer, anywhere, nodes); got != 1 {
		t.Errorf("chose node %d while the A10 is in demand, want 1", got)
	}
	observe(placer, historyLength, apps(percent(100)).models("T4").demand())
	if got := choice(placer, anywhere, nodes); got != 0 {
		t.Errorf("chose node %d once the T4 is in demand, want 0", got)
	}
}

func TestBaselinesChooseTheFullestAndTheEmptiest(t *testing.T) {
	nodes := []*Node{node(filled(25, 25), filled(25, 25)), node(filled(75, 75), filled(50, 50)), node(filled(75, 75), filled(0, 0))}
	for strategy, want := range map[Strategy]string{BestFit: "node 1 card 0", Spread: "node 2 card 1"} {
		placer, d := newPlacer(t, strategy), asking(percent(25), 0)
		at := choice(placer, d, nodes)
		placement, _ := placer.Place(d, nodes[at])
		if got := fmt.Sprintf("node %d card %s", at, cardsOf(placement)); got != want {
			t.Errorf("%s chose %s, want %s", strategy, got, want)
		}
	}
}

func TestPackScoresStayFiniteOnExtremeClusters(t *testing.T) {
	var manyKinds []*Node
	for i := range int64(2 * maxKinds) {
		manyKinds = append(manyKinds, node(card(1<<(i/2+5)+i, 0)))
	}
	for name, nodes := range map[string][]*Node{
		"no nodes":     nil,
		"no cards":     {node()},
		"no room":      {node(filled(100, 100))},
		"no compute":   {node(filled(1, 100))},
		"many kinds":   manyKinds,
		"a card of 1M": {node(card(1, 0))},
	} {
		t.Run(name, func(t *testing.T) {
			placer := newPlacer(t, Pack)
			for size := range int64(200) {
				observe(placer, 1, asking(mib(1+size*size*size), size), asking(on(2, percent(1+size/2)), 0))
				placer.Refresh(slices.Values(nodes))
				for _, n := range append(nodes, node(filled(0, 0))) {
					if score := placer.Evaluate(asking(mib(1), 1), n).Score; !(score > -1e6 && score < 1e6) {
						t.Fatalf("score = %v", score)
					}
				}
			}
		})
	}
}

// busyCluster returns nodes of eight cards, no two in the same state, and a placer that has seen their pods.
func busyCluster(t testing.TB, size int) (*Placer, []*Node) {
	r, placer, nodes := rand.New(rand.NewPCG(3, 3)), newPlacer(t, Pack), make([]*Node, size)
	for i := range nodes {
		cards := make([]Card, 8)
		for j := range cards {
			booked := oneOf[int64](r, 0, 25, 50, 80, 100, 100)
			cards[j] = filled(booked, booked)
		}
		nodes[i] = NewNode(cards, Host{CPUMilli: r.Int64N(96_000), MemoryMiB: 1 << 18})
	}
	for range historyLength {
		placer.Observe(asking(oneOf(r, percent(1+r.Int64N(100)), percent(25), on(4, percent(100))), r.Int64N(16)))
	}
	placer.Refresh(slices.Values(nodes))
	return placer, nodes
}

func TestJudgingDoesNotAllocate(t *testing.T) {
	placer, nodes := busyCluster(t, 50)
	demands := []*Demand{asking(percent(60), 4), pod{}.inits(mib(900)).apps(on(2, percent(50)), mib(300)).models("T4").demand()}
	allocations := testing.AllocsPerRun(3, func() {
		placer.epoch++
		for _, d := range demands {
			for _, n := range nodes {
				placer.Evaluate(d, n)
			}
		}
	})
	if allocations != 0 {
		t.Errorf("%v allocations, want none", allocations)
	}
}

func BenchmarkDecisionAmong5000Nodes(b *testing.B) {
	placer, nodes := busyCluster(b, 5000)
	d := asking(percent(25), 4)
	b.Run("remembered", func(b *testing.B) {
		for b.Loop() {
			choice(placer, d, nodes)
		}
	})
	b.Run("fresh", func(b *testing.B) {
		for b.Loop() {
			placer.epoch++
			choice(placer, d, nodes)
		}
	})
	b.Run("refresh", func(b *testing.B) {
		for b.Loop() {
			placer.search.strategy.(*packer).refreshTimer.next = 0
			placer.Refresh(slices.Values(nodes))
		}
	})
}
