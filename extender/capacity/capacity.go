// Package capacity tells the kubectl plugin what each card has free, and which
// cards a share can use. The extender's own ledger and rules give the answers,
// so the plugin never reports room that the extender would refuse.
package capacity

import (
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/extender/internal/ledger"
	"github.com/gpuslice/gpuslice/extender/internal/pack"
)

// Card is a card with what is booked on it.
type Card struct {
	v1alpha1.Card
	Node string
	// Withheld is empty for a card on offer. Otherwise it is the card's own state,
	// "Cordoned", "NodeNotReady", or the extender's reason in words.
	Withheld string
	// Free is what a new share can have.
	Booked, Free share.Use
	Overbooked   bool
	Pods         int
	view         pack.Card
}

// Cards returns the cards of each node, in the order given, with the bookings of the pods.
func Cards(gpuNodes []v1alpha1.GPUNode, pods []corev1.Pod) (byNode [][]Card) {
	l := ledger.New()
	for i := range gpuNodes {
		l.SetInventory(ledger.NewInventory(&gpuNodes[i]))
	}
	for i := range pods {
		l.SetPod(ledger.NewPod(&pods[i]))
	}
	snapshot := l.Snapshot()
	for _, gpuNode := range gpuNodes {
		node := snapshot.Node(gpuNode.Name)
		podsOn := map[string]int{}
		for _, pod := range node.Pods {
			for _, grant := range pod.Booked {
				podsOn[grant.UUID]++
			}
		}
		cards := make([]Card, len(gpuNode.Status.Cards))
		for i, view := range node.View.Cards() {
			card := gpuNode.Status.Cards[i]
			cards[i] = Card{
				Card: card, Node: gpuNode.Name, Withheld: withheld(card, view), Pods: podsOn[card.UUID],
				Booked: view.Booked, Free: view.Free(), Overbooked: view.Overbooked(), view: view,
			}
		}
		byNode = append(byNode, cards)
	}
	return byNode
}

func withheld(card v1alpha1.Card, view pack.Card) string {
	switch {
	case card.State != v1alpha1.CardReady:
		return string(card.State)
	case view.Withheld == pack.WithheldCordoned:
		return "Cordoned"
	case view.Withheld == pack.WithheldNodeNotReady:
		return "NodeNotReady"
	}
	return view.Withheld
}

// Eligible returns those of one node's cards that a container of a pod may use
// if they have the room. Where a card's level or the policy's ceiling leaves it
// none, reason is what the scheduler says of that.
func Eligible(cards []Card, limits share.Limits, container share.ContainerLimits) (eligible []Card, reason string) {
	placer, _ := pack.NewPlacer(pack.Spread) // Any strategy finds the same fits.
	check := func(count int, cards ...Card) pack.Refusal {
		views := make([]pack.Card, len(cards))
		for i := range cards {
			views[i] = cards[i].view
		}
		limits.Containers = []share.ContainerLimits{container}
		limits.Containers[0].Cards = count
		return placer.Check(pack.NewDemand(&limits, nil, pack.Host{}), pack.NewNode(views, pack.Host{}))
	}
	switch refusal := check(container.Cards, cards...); {
	case refusal.Cause == pack.WholeOnly || refusal.Cause == pack.OverCeiling:
		return nil, refusal.String()
	case refusal.Ineligible():
		return nil, ""
	}
	return slices.DeleteFunc(slices.Clone(cards), func(card Card) bool { return check(1, card).Ineligible() }), ""
}
