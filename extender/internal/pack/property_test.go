package pack

import (
	"fmt"
	"math/bits"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/gpuslice/gpuslice/api/share"
)

func oneOf[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

func randomNode(r *rand.Rand, most int) *Node {
	cards := make([]Card, 1+r.IntN(most))
	measured := r.IntN(2) == 0
	for i := range cards {
		cards[i] = Card{
			Model:      oneOf(r, "T4", "T4", "A10"),
			UsableMiB:  oneOf[int64](r, 1000, 1000, 1000, 1499, 2000, 2000, 0),
			ForeignMiB: oneOf[int64](r, 0, 0, 0, 0, 300),
			Booked:     share.Use{MemoryMiB: oneOf[int64](r, 0, 0, 0, 200, 500, 1200), ComputeMilli: oneOf[int64](r, 0, 0, 0, 0, 500, 1100)},
			Withheld:   oneOf(r, "", "", "", "", "", "", "", "cordoned"),
			WholeOnly:  r.IntN(10) == 0,
		}
		for j := 0; measured && j < len(cards); j++ {
			cards[i].Distances = append(cards[i].Distances, int32(10*bits.Len(uint(i^j))))
		}
	}
	return node(cards...)
}

// withRandomSiblings returns the node as the pod sees it.
func withRandomSiblings(r *rand.Rand, p pod, n *Node) *Node {
	counts := make([]int, len(n.cards))
	for i := 0; p.limits.CardAntiAffinity != "" && i < len(counts); i++ {
		counts[i] = oneOf(r, 0, 0, 1, 2)
	}
	return n.WithSiblings(counts)
}

func randomPod(r *rand.Rand) pod {
	randomShare := func() share.Share {
		s := oneOf(r, percent(25), percent(40), percent(100), mib(200), mib(300), mib(700),
			share.Share{MemoryMiB: 100, Compute: fraction(3, 5)})
		return on(oneOf(r, 1, 1, 1, 2), s)
	}
	var p pod
	for range r.IntN(3) {
		p = oneOf(r, p.inits(randomShare()), p.sidecar(randomShare()))
	}
	for range 1 + r.IntN(2) {
		p = p.apps(randomShare())
	}
	p = oneOf(r, p, p, p.apart(share.AntiAffinityRequired), p.apart(share.AntiAffinityPreferred), p.preferring("A10"))
	if !slices.ContainsFunc(p.limits.Containers, func(c share.ContainerLimits) bool { return c.Cards > 1 }) {
		p = oneOf(r, p, p.onOneCard())
	}
	return oneOf(r, p, p, p, p.models("T4"), p.excluding("T4"),
		p.ceiling(share.Ceiling{MemoryMiB: 1000}), p.ceiling(share.Ceiling{MemoryFraction: fraction(1, 2)}))
}

// flaw says what is wrong with an allocation, by the API's own count of what a pod books.
func flaw(p pod, n *Node, a share.Allocation) string {
	byUUID := func(uuid string) Card {
		return n.cards[slices.IndexFunc(n.cards, func(c Card) bool { return c.UUID == uuid })]
	}
	ceiling := p.limits.Ceiling
	for _, c := range p.limits.Containers {
		var total int64
		distinct := map[string]bool{}
		for _, g := range a.Grants(c.Name) {
			card := byUUID(g.UUID)
			total, distinct[g.UUID] = total+g.MemoryMiB, true
			switch {
			case g.Use != c.On(card.UsableMiB) || g.MemoryMiB == 0:
				return "a grant is not the share"
			case card.Withheld != "" || !p.limits.AcceptsModel(card.Model) || card.WholeOnly && g.MemoryMiB != card.UsableMiB:
				return "a card is not on offer to the share"
			case !ceiling.MemoryFraction.IsZero() && g.MemoryMiB > ceiling.MemoryFraction.Of(card.UsableMiB):
				return "a grant passes the ceiling"
			}
		}
		if len(distinct) != c.Cards || ceiling.MemoryMiB > 0 && total > ceiling.MemoryMiB {
			return "a container has the wrong number of cards, or passes the ceiling"
		}
	}
	for uuid, use := range a.Booked(&p.spec) {
		card := byUUID(uuid)
		if sum := card.Booked.Plus(use); sum.MemoryMiB+card.ForeignMiB > card.UsableMiB || sum.ComputeMilli > share.WholeCompute {
			return "a card is overbooked"
		}
		if n.siblings != nil && p.limits.CardAntiAffinity == share.AntiAffinityRequired &&
			n.siblings[slices.IndexFunc(n.cards, func(c Card) bool { return c.UUID == uuid })] > 0 {
			return "a card holds a sibling"
		}
	}
	if p.limits.SameCard && len(a.Booked(&p.spec)) > 1 {
		return "the containers are on several cards"
	}
	return ""
}

// anyFit tries every set of cards for every container after those in done.
func anyFit(p pod, n *Node, done []share.ContainerAllocation) bool {
	if len(done) == len(p.limits.Containers) {
		return flaw(p, n, share.Allocation{Containers: done}) == ""
	}
	c := p.limits.Containers[len(done)]
	for set := range uint(1) << len(n.cards) {
		if bits.OnesCount(set) != c.Cards {
			continue
		}
		next := share.ContainerAllocation{Name: c.Name}
		for i, card := range n.cards {
			if set&(1<<i) != 0 {
				next.Cards = append(next.Cards, share.Grant{UUID: card.UUID, Use: c.On(card.UsableMiB)})
			}
		}
		if anyFit(p, n, append(done, next)) {
			return true
		}
	}
	return false
}

func emptied(n *Node) *Node {
	cards := slices.Clone(n.cards)
	for i := range cards {
		cards[i].Booked = share.Use{}
	}
	return node(cards...)
}

func TestAFitIsFoundExactlyWhenOneExists(t *testing.T) {
	r, placer, outcomes := rand.New(rand.NewPCG(1, 1)), newPlacer(t, BestFit), map[Cause]int{}
	for range 3000 {
		p, n := randomPod(r), randomNode(r, 4)
		n = withRandomSiblings(r, p, n)
		got := placer.Check(p.demand(), n)
		outcomes[got.Cause]++
		if fits := anyFit(p, n, nil); fits == got.Refused() {
			t.Fatalf("got %q, but trying every arrangement gives %t\npod %+v\ncards %+v", got, fits, p.limits, n.cards)
		}
		if got.Refused() && got.Resolvable != anyFit(p, emptied(n), nil) {
			t.Fatalf("%q is wrongly resolvable=%t\npod %+v\ncards %+v", got, got.Resolvable, p.limits, n.cards)
		}
	}
	for cause := range SearchLimit {
		if outcomes[cause] == 0 {
			t.Errorf("no input ended in cause %d", cause)
		}
	}
}

func TestNoPlacementOverbooksACard(t *testing.T) {
	for _, strategy := range strategies {
		t.Run(string(strategy), func(t *testing.T) {
			r, placer, placed := rand.New(rand.NewPCG(2, 2)), newPlacer(t, strategy), 0
			nodes := make([]*Node, 20)
			for i := range nodes {
				nodes[i] = randomNode(r, 8)
			}
			for range 1000 {
				p, at := randomPod(r), r.IntN(len(nodes))
				d, n := p.demand(), withRandomSiblings(r, p, nodes[at])
				placer.Observe(d)
				placer.Refresh(slices.Values(nodes))
				if got, want := placer.Best(d, nodes), choice(placer, d, nodes); got != want {
					t.Fatalf("Best gives node %d, and judging each gives %d", got, want)
				}
				got, refusal := placer.Place(d, n)
				if v := placer.Evaluate(d, n); v.Refusal != refusal || !(v.Score > -1e6 && v.Score < 1e6) {
					t.Fatalf("Evaluate gives %q with the score %v, and Place gives %q", v, v.Score, refusal)
				}
				if refusal.Refused() {
					nodes[at] = oneOf(r, nodes[at], randomNode(r, 8))
					continue
				}
				if flaw := flaw(p, n, got.Allocation); flaw != "" {
					t.Fatalf("%s\nallocation %+v\ncards %+v", flaw, got.Allocation, n.cards)
				}
				booked := got.Allocation.Booked(&p.spec)
				for i, use := range got.Booked {
					if want := booked[fmt.Sprint(i)]; use != want {
						t.Fatalf("card %d books %+v, and the allocation comes to %+v", i, use, want)
					}
				}
				nodes[at], placed = n.With(got), placed+1
			}
			if placed < 200 {
				t.Errorf("only %d pods were placed", placed)
			}
		})
	}
}

func TestAHopelessSearchStopsAtItsBound(t *testing.T) {
	// Each card holds one container, and there is one more container than cards.
	var cards []Card
	p := apps(mib(600))
	for i := range int64(12) {
		cards, p = append(cards, card(1000, i)), p.apps(mib(600))
	}
	placer := newPlacer(t, BestFit)
	if got := placer.Check(p.demand(), node(cards...)); got.Cause != SearchLimit {
		t.Errorf("on unlike cards: %q, want the search's limit", got)
	}
	if got := placer.Check(p.demand(), emptied(node(cards...))); got.Cause != NoArrangement {
		t.Errorf("on equal cards: %q, want a complete search", got)
	}
}
