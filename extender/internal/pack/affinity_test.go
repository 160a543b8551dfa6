package pack

import (
	"slices"
	"strings"
	"testing"

	"github.com/gpuslice/gpuslice/api/share"
)

func (p pod) excluding(models ...string) pod {
	p.limits.ExcludeModels = models
	return p
}

func (p pod) preferring(models ...string) pod {
	p.limits.PreferModels = models
	return p
}

func (p pod) onOneCard() pod {
	p.limits.SameCard = true
	return p
}

func (p pod) apart(rule share.AntiAffinity) pod {
	p.limits.CardAntiAffinity = rule
	return p
}

func model(name string, bookedMiB int64) Card {
	return Card{Model: name, UsableMiB: 1000, Booked: share.Use{MemoryMiB: bookedMiB}}
}

func TestEveryStrategyHonoursTheChoiceOfCards(t *testing.T) {
	const required, preferred = share.AntiAffinityRequired, share.AntiAffinityPreferred
	small, equal := apps(mib(100)), node(card(1000, 100), card(1000, 100), card(1000, 100))
	fleet := node(model("T4", 500), model("A10", 0), model("A100", 800))
	closeT4s := node(
		Card{Model: "T4", UsableMiB: 1000, Distances: []int32{0, 10, 50, 50}},
		Card{Model: "T4", UsableMiB: 1000, Distances: []int32{10, 0, 50, 50}},
		Card{Model: "A10", UsableMiB: 1000, Distances: []int32{50, 50, 0, 50}},
		Card{Model: "A10", UsableMiB: 1000, Distances: []int32{50, 50, 50, 0}},
	)
	for name, tt := range map[string]struct {
		node *Node
		pod  pod
		// want is the cards, or a part of the refusal.
		want string
	}{
		"an excluded model":                {fleet, small.excluding("T4", "A10"), "2"},
		"one that policy excludes":         {fleet, small.excluding("A100").ceiling(share.Ceiling{ExcludeModels: []string{"T4"}}), "1"},
		"every model excluded":             {equal, small.excluding("T4"), "exclude-models"},
		"exclusion beats preference":       {fleet, small.excluding("A100").preferring("A100", "T4"), "0"},
		"the first preference":             {fleet, small.preferring("A100", "T4"), "2"},
		"the second if the first is full":  {fleet, apps(mib(300)).preferring("A100", "T4"), "0"},
		"any other if both are":            {fleet, apps(mib(600)).preferring("A100", "T4"), "1"},
		"a preference beats closeness":     {closeT4s, apps(on(2, mib(100))).preferring("A10"), "2|3"},
		"one card for two containers":      {node(card(1000, 500), card(1000, 0), card(1000, 500)), apps(mib(500), mib(400)).onOneCard(), "1 1"},
		"no card for both":                 {equal, apps(mib(500), mib(500)).onOneCard(), "same-card"},
		"away from siblings":               {equal.WithSiblings([]int{1, 0, 1}), small.apart(required), "1"},
		"a sibling on each card":           {equal.WithSiblings([]int{1, 1, 1}), small.apart(required), "card-anti-affinity"},
		"a sibling on the card with room":  {fleet.WithSiblings([]int{0, 1, 0}), apps(mib(600)).apart(required), "card-anti-affinity"},
		"no room, siblings or not":         {equal.WithSiblings([]int{1, 1, 1}), apps(mib(950)).apart(required), "50 MiB short"},
		"the fewest siblings":              {equal.WithSiblings([]int{2, 2, 1}), small.apart(preferred), "2"},
		"siblings count before the models": {fleet.WithSiblings([]int{0, 0, 1}), small.apart(preferred).preferring("A100", "A10"), "1"},
	} {
		for _, strategy := range strategies {
			t.Run(name+"/"+string(strategy), func(t *testing.T) {
				placement, refusal := newPlacer(t, strategy).Place(tt.pod.demand(), tt.node)
				if got := cardsOf(placement); got != tt.want && (len(tt.want) < len("same-card") || !strings.Contains(refusal.String(), tt.want)) {
					t.Errorf("got cards %q (%s), want %q", got, refusal, tt.want)
				}
			})
		}
	}
}

func TestAPreferenceOutranksTheScoreOfANode(t *testing.T) {
	nodes := []*Node{node(model("T4", 800)), node(model("A10", 400)), node(model("T4", 0))}
	for _, strategy := range strategies {
		placer := newPlacer(t, strategy)
		placer.Refresh(slices.Values(nodes))
		for _, wanted := range []int{1, 0, 1} {
			name := nodes[wanted].cards[0].Model
			if got := placer.Best(apps(mib(200)).preferring(name).demand(), nodes); nodes[got].cards[0].Model != name {
				t.Errorf("%s puts a pod that prefers %s on node %d", strategy, name, got)
			}
		}
		twins := []*Node{nodes[1].WithSiblings([]int{1}), nodes[1]}
		if got := placer.Best(apps(mib(200)).apart(share.AntiAffinityPreferred).demand(), twins); got != 1 {
			t.Errorf("%s puts a pod beside its sibling, though an equal node has none", strategy)
		}
	}
}
