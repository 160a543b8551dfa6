package pack

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"

	"github.com/gpuslice/gpuslice/api/share"
)

var strategies = []Strategy{Pack, Spread, BestFit}

func newPlacer(t testing.TB, name Strategy) *Placer {
	t.Helper()
	p, err := NewPlacer(name)
	if err != nil {
		t.Fatal(err)
	}
	return p
}

// node names its cards "0", "1" and so on, and has CPU and memory to spare.
func node(cards ...Card) *Node {
	cards = slices.Clone(cards)
	for i := range cards {
		cards[i].UUID = fmt.Sprint(i)
	}
	return NewNode(cards, Host{CPUMilli: 64_000, MemoryMiB: 1 << 18})
}

func card(usableMiB, bookedMiB int64) Card {
	return Card{Model: "Tesla T4", UsableMiB: usableMiB, Booked: share.Use{MemoryMiB: bookedMiB}}
}

func fraction(num, den int64) share.Fraction {
	f, err := share.NewFraction(num, den)
	if err != nil {
		panic(err)
	}
	return f
}

func mib(n int64) share.Share { return share.Share{Cards: 1, MemoryMiB: n} }

func percent(n int64) share.Share {
	return share.Share{Cards: 1, MemoryFraction: fraction(n, 100), Compute: fraction(n, 100)}
}

func on(cards int, s share.Share) share.Share {
	s.Cards = cards
	return s
}

// pod builds a pod's limits and spec together.
type pod struct {
	limits share.Limits
	spec   corev1.PodSpec
}

func apps(shares ...share.Share) pod { return pod{}.apps(shares...) }

func (p pod) add(list *[]corev1.Container, s share.Share, restart *corev1.ContainerRestartPolicy) share.Limits {
	name := fmt.Sprint("c", len(p.limits.Containers))
	*list = append(slices.Clone(*list), corev1.Container{Name: name, RestartPolicy: restart})
	p.limits.Containers = append(slices.Clone(p.limits.Containers), share.ContainerLimits{Name: name, Share: s})
	return p.limits
}

func (p pod) apps(shares ...share.Share) pod {
	for _, s := range shares {
		p.limits = p.add(&p.spec.Containers, s, nil)
	}
	return p
}

func (p pod) inits(shares ...share.Share) pod {
	for _, s := range shares {
		p.limits = p.add(&p.spec.InitContainers, s, nil)
	}
	return p
}

func (p pod) sidecar(s share.Share) pod {
	p.limits = p.add(&p.spec.InitContainers, s, new(corev1.ContainerRestartPolicyAlways))
	return p
}

func (p pod) models(models ...string) pod {
	p.limits.Models = models
	return p
}

func (p pod) ceiling(c share.Ceiling) pod {
	p.limits.Ceiling = c
	return p
}

func (p pod) demand() *Demand { return NewDemand(&p.limits, &p.spec, Host{}) }

// cardsOf writes each container's cards, as in "0|3 1".
func cardsOf(p Placement) string {
	var containers []string
	for _, c := range p.Allocation.Containers {
		var uuids []string
		for _, g := range c.Cards {
			uuids = append(uuids, g.UUID)
		}
		containers = append(containers, strings.Join(uuids, "|"))
	}
	return strings.Join(containers, " ")
}

func TestEveryStrategyFindsTheOnlyGoodFit(t *testing.T) {
	twoPairs := node(
		Card{UsableMiB: 100, Distances: []int32{0, 50, 50, 50}},
		Card{UsableMiB: 100, Distances: []int32{50, 0, 30, 0}},
		Card{UsableMiB: 100, Distances: []int32{50, 30, 0, 30}},
		Card{UsableMiB: 100, Distances: []int32{50, 0, 30, 0}},
	)
	tests := map[string]struct {
		node *Node
		pod  pod
		want string
	}{
		"the larger of unequal cards":    {node(card(10_000, 0), card(20_000, 0)), apps(mib(15_000)), "1"},
		"the card that no outsider uses": {node(Card{UsableMiB: 1000, ForeignMiB: 900}, card(1000, 0)), apps(percent(25)), "1"},
		"the card that is on offer":      {node(Card{UsableMiB: 1000, Withheld: "cordoned"}, card(1000, 0)), apps(mib(1)), "1"},
		"the model by whole word": {
			node(Card{Model: "NVIDIA A100", UsableMiB: 1000}, Card{Model: "NVIDIA A10", UsableMiB: 1000}),
			apps(mib(1)).models("A10"), "1",
		},
		"a whole card where sharing is not enforced": {node(Card{UsableMiB: 1000, WholeOnly: true}), apps(percent(100)), "0"},
		"memory alone beside all of the compute": {
			node(Card{UsableMiB: 1000, Booked: share.Use{MemoryMiB: 500, ComputeMilli: 1000}}), apps(mib(500)), "0",
		},
		"distinct cards":    {node(card(1000, 0), card(1000, 950), card(1000, 0)), apps(on(2, mib(100))), "0|2"},
		"the closest cards": {twoPairs, apps(on(2, percent(100))), "1|3"},
		"the cards that keep within the ceiling": {
			node(card(4000, 0), card(1000, 0), card(4000, 0), card(2000, 0)),
			apps(on(2, percent(50))).ceiling(share.Ceiling{MemoryMiB: 2000}), "1|3",
		},
		"an arrangement that a greedy choice misses": {
			node(card(700, 0), card(600, 0)), apps(mib(300), mib(500), mib(300), mib(200)), "1 0 1 0",
		},
		"no card for no share": {node(), pod{}, ""},
	}
	for name, tt := range tests {
		for _, strategy := range strategies {
			t.Run(name+"/"+string(strategy), func(t *testing.T) {
				got, refusal := newPlacer(t, strategy).Place(tt.pod.demand(), tt.node)
				if refusal.Refused() || cardsOf(got) != tt.want {
					t.Errorf("cards = %q (%s), want %q", cardsOf(got), refusal, tt.want)
				}
			})
		}
	}
}

func TestRefusalsSayWhyAndWhetherPreemptionCouldHelp(t *testing.T) {
	whole := Card{UsableMiB: 1000, Booked: percent(100).On(1000)}
	tests := map[string]struct {
		node       *Node
		pod        pod
		want       string
		resolvable bool
	}{
		"an overbooked card": {
			node(card(11<<10, 12<<10)), apps(mib(1 << 10)),
			"no card has 1024 MiB of memory free (the largest free is 0 MiB: 1024 MiB short; a card is overbooked by 1024 MiB)", true,
		},
		"larger than any card": {
			node(card(10_000, 0), card(20_000, 0)), apps(mib(25_000)),
			"no card has 25000 MiB of usable memory (the largest is 20000 MiB: 5000 MiB short)", false,
		},
		"memory alone on a card held whole": {
			node(whole), apps(mib(1)), "no card has 1 MiB of memory free (the largest free is 0 MiB: 1 MiB short)", true,
		},
		"a whole card where memory alone is held": {
			node(card(1000, 1)), apps(percent(100)), "no card has 1000 MiB of memory free (the largest free is 999 MiB: 1 MiB short)", true,
		},
		"no compute": {
			node(Card{UsableMiB: 1000, Booked: share.Use{MemoryMiB: 1, ComputeMilli: 875}}), apps(percent(25)),
			"no card has 25% of compute free beside the memory (the largest free is 12.5%: 12.5% short)", true,
		},
		"memory held by an outsider": {
			node(Card{UsableMiB: 1000, ForeignMiB: 900}), apps(mib(250)),
			"no card has 250 MiB beside the memory held outside gpuslice (the largest is 100 MiB: 150 MiB short)", false,
		},
		"the most free on a card that is too small": {
			node(card(10_000, 0), card(20_000, 15_000)), apps(mib(12_000)),
			"no card has 12000 MiB of memory free (the largest free is 10000 MiB: 2000 MiB short)", true,
		},
		"one card short": {
			node(card(1000, 0), card(1000, 700), card(1000, 800)), apps(on(2, mib(500))),
			"fewer than 2 cards have 500 MiB of memory free (the next largest free is 300 MiB: 200 MiB short)", true,
		},
		"a full card beside a broken one": {
			node(Card{UsableMiB: 1000, Withheld: "unhealthy"}, card(1000, 900)), apps(mib(200)),
			"no card has 200 MiB of memory free (the largest free is 100 MiB: 100 MiB short)", true,
		},
		"no cards":       {node(), apps(mib(1)), "node has no card", false},
		"too few cards":  {node(card(1000, 0)), apps(on(2, mib(1))), "node has fewer than 2 cards", false},
		"another model":  {node(card(1000, 0)), apps(mib(1)).models("A10"), "no card has an accepted model", false},
		"policy's model": {node(card(1000, 0)), apps(mib(1)).ceiling(share.Ceiling{Models: []string{"L4"}}), "no card has an accepted model", false},
		"withheld":       {node(Card{UsableMiB: 1000, Withheld: "cordoned"}), apps(mib(1)), "cards are cordoned", false},
		"whole only": {
			node(Card{UsableMiB: 1000, WholeOnly: true}), apps(percent(99)),
			"cards cannot enforce a memory limit and are offered only whole", false,
		},
		"a fraction past the ceiling in bytes": {
			node(card(1000, 0), card(1000, 0)), apps(on(2, percent(50))).ceiling(share.Ceiling{MemoryMiB: 900}),
			"the share comes to 1000 MiB on these cards and the policy allows 900 MiB", false,
		},
		"bytes past the ceiling as a fraction": {
			node(card(1000, 0)), apps(mib(600)).ceiling(share.Ceiling{MemoryFraction: fraction(1, 2)}),
			"the share comes to 600 MiB on these cards and the policy allows 500 MiB", false,
		},
		"containers that would fit on an empty node": {
			node(card(1000, 300)), apps(mib(500), mib(500)),
			"each container's share fits alone but the cards cannot hold them all", true,
		},
		"containers that never fit together": {
			node(card(1000, 0)), apps(mib(600), mib(600)),
			"each container's share fits alone but the cards cannot hold them all", false,
		},
	}
	for name, tt := range tests {
		t.Run(name, func(t *testing.T) {
			got := newPlacer(t, BestFit).Evaluate(tt.pod.demand(), tt.node)
			if got.String() != tt.want || got.Resolvable != tt.resolvable {
				t.Errorf("got %q, resolvable %t\nwant %q, resolvable %t", got, got.Resolvable, tt.want, tt.resolvable)
			}
		})
	}
}

func TestACardTakesAsManySharesAsItsUsableMemoryHolds(t *testing.T) {
	tests := map[string]struct {
		usableMiB int64
		share     share.Share
		want      int
	}{
		"small shares of a large card":     {46068, mib(2000), 23},
		"halves of the total, not usable":  {15360 - 450, mib(7680), 1},
		"quarters, which are rounded down": {15360 - 450, percent(25), 4},
	}
	for name, tt := range tests {
		t.Run(name, func(t *testing.T) {
			placer, n, placed := newPlacer(t, Pack), node(card(tt.usableMiB, 0)), 0
			for range tt.want + 1 {
				if p, refusal := placer.Place(apps(tt.share).demand(), n); !refusal.Refused() {
					n, placed = n.With(p), placed+1
				}
			}
			if placed != tt.want {
				t.Errorf("placed %d, want %d", placed, tt.want)
			}
		})
	}
}

func TestInitContainersCountByTheirPeak(t *testing.T) {
	tests := map[string]struct {
		pod  pod
		want int64
	}{
		"one after another":           {pod{}.inits(mib(10_000), mib(10_000), mib(10_000)).apps(mib(2000)), 10_000},
		"beside an earlier sidecar":   {pod{}.sidecar(mib(3000)).inits(mib(10_000)).apps(mib(2000)), 13_000},
		"not beside a later sidecar":  {pod{}.inits(mib(10_000)).sidecar(mib(3000)).apps(mib(2000)), 10_000},
		"a sidecar adds to the app's": {pod{}.inits(mib(10_000)).sidecar(mib(3000)).apps(mib(9000)), 12_000},
	}
	for name, tt := range tests {
		t.Run(name, func(t *testing.T) {
			got, refusal := newPlacer(t, Pack).Place(tt.pod.demand(), node(card(16<<10, 0)))
			if diff := cmp.Diff([]share.Use{{MemoryMiB: tt.want}}, got.Booked); diff != "" {
				t.Errorf("booked (%s) (-want +got):\n%s", refusal, diff)
			}
		})
	}
}

func TestAnInitContainerUsesTheCardOfItsApp(t *testing.T) {
	for _, strategy := range strategies {
		got, _ := newPlacer(t, strategy).Place(pod{}.inits(mib(600)).apps(mib(500)).demand(), node(card(1000, 0), card(1000, 0)))
		if want := "0 0"; cardsOf(got) != want {
			t.Errorf("%s: cards = %q, want %q", strategy, cardsOf(got), want)
		}
	}
}

func TestNodesWithOneCauseShareTheNearestMiss(t *testing.T) {
	placer, d := newPlacer(t, Pack), apps(mib(500)).demand()
	var reasons Reasons
	var refusals []Refusal
	for _, n := range []*Node{node(card(1000, 900)), node(card(1000, 600)), node(card(400, 0)), node(card(1000, 800))} {
		refusals = append(refusals, placer.Check(d, n))
		reasons.Add(refusals[len(refusals)-1])
	}
	got := map[string]int{}
	for _, r := range refusals {
		got[reasons.Text(r)]++
	}
	want := map[string]int{
		"no card has 500 MiB of memory free (the largest free is 400 MiB: 100 MiB short)": 3,
		"no card has 500 MiB of usable memory (the largest is 400 MiB: 100 MiB short)":    1,
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("reasons (-want +got):\n%s", diff)
	}
}
