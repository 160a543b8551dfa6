package share

import (
	"slices"
	"strings"
	"unicode"
)

// MatchesModel reports whether a card's product name is one of the models. An
// empty list matches every card. A model matches when all of its words are
// among the product's, in any case: "A100 80GB" matches "NVIDIA A100-SXM4-80GB",
// and "A10" does not. "NVIDIA" is a word of every product, as the driver leaves it
// out of some names, such as "Tesla T4", and other systems put it back.
func MatchesModel(models []string, product string) bool {
	if len(models) == 0 {
		return true
	}
	have := append(words(product), "nvidia")
	lacking := func(word string) bool { return !slices.Contains(have, word) }
	return slices.ContainsFunc(models, func(model string) bool {
		want := words(model)
		return len(want) > 0 && !slices.ContainsFunc(want, lacking)
	})
}

func words(name string) []string {
	return strings.FieldsFunc(strings.ToLower(name), func(r rune) bool {
		return !unicode.IsLetter(r) && !unicode.IsDigit(r)
	})
}
