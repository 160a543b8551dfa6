package policy

import (
	"regexp"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/gpuslice/gpuslice/api/share"
)

func (p *Policy) compileModels(models []string, at *field.Path) Setting[[]string] {
	for i, model := range models {
		if !IsModel(model) {
			p.invalid(at.Index(i), model, "write one model, such as A10")
		} else if fix := ModelOperator(model); fix != "" {
			p.mistakes = append(p.mistakes, field.Invalid(at.Index(i), model, fix))
		}
	}
	return setList(p, at, models)
}

// IsModel reports whether the text can name one model of card.
func IsModel(text string) bool {
	return len(text) <= 64 && !strings.Contains(text, ",") && share.MatchesModel([]string{text}, text)
}

// operators match what people write to combine models. A model matches by its words alone, so "!T4" would mean a T4.
var operators = []struct {
	pattern *regexp.Regexp
	fix     string
}{{
	regexp.MustCompile(`(?i)[!！~¬≠]|^\W*\p{Pd}|^\W*\^[^$]*$|\b(not?|non|except|exclude|excluding|without)\b`),
	"a model cannot be negated: write its plain name in the annotation " + share.ExcludeModelsAnnotation + ", or in a policy's placement.excludeModels",
}, {
	regexp.MustCompile(`[<>≤≥]|\+\s*$`),
	"models have no order: list each model",
}, {
	regexp.MustCompile(`(?i)[|;&，、]|\bor\b|\w/[a-z]`),
	"this would match only a card that has all of these words: list the models apart, as in A10,T4",
}}

// ModelOperator says what to write in place of a model that holds an operator. It returns "" for a plain one.
func ModelOperator(model string) (fix string) {
	for _, operator := range operators {
		if operator.pattern.MatchString(model) {
			return operator.fix
		}
	}
	return ""
}
