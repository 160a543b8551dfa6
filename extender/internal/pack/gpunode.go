package pack

import (
	"cmp"
	"slices"
	"strings"
	"unique"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuslice/gpuslice/api/v1alpha1"
)

// The values of Card.Withheld that a card's own state does not show.
const (
	WithheldCordoned     = "cordoned"
	WithheldNodeNotReady = "not offered"
)

// CardsOf returns a GPUNode's cards in its order, with nothing booked. If the
// node as a whole offers none, notReady says why.
func CardsOf(node *v1alpha1.GPUNode) (cards []Card, notReady string) {
	switch ready := meta.FindStatusCondition(node.Status.Conditions, v1alpha1.GPUNodeReady); {
	case ready == nil:
		notReady = "GPUNode is not ready"
	case ready.Status != metav1.ConditionTrue:
		notReady = "GPUNode is not ready (" + ready.Reason + ")"
	}
	cards = make([]Card, len(node.Status.Cards))
	for i, card := range node.Status.Cards {
		var withheld string
		switch {
		case notReady != "":
			withheld = WithheldNodeNotReady
		case card.State != v1alpha1.CardReady:
			withheld = cmp.Or(strings.ToLower(string(card.State)), "not ready")
		case card.UUID == "":
			withheld = "without a UUID"
		case slices.Contains(node.Spec.CordonedCards, card.UUID):
			withheld = WithheldCordoned
		}
		cards[i] = Card{
			// Every pod on the card repeats its UUID, and most cards share a model.
			UUID:       unique.Make(card.UUID).Value(),
			Model:      unique.Make(card.Model).Value(),
			UsableMiB:  card.UsableMemoryMiB,
			ForeignMiB: card.ForeignMemoryMiB,
			Withheld:   withheld,
			WholeOnly:  card.Levels.Memory == v1alpha1.MemoryLevelNone,
			Distances:  card.Distances,
		}
	}
	return cards, notReady
}
