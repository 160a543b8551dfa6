package policy

import (
	"slices"

	"k8s.io/apimachinery/pkg/labels"

	"github.com/gpuslice/gpuslice/api/v1alpha1"
)

// Overlaps returns the other valid policies of the set that can cover the same
// pod as p, from the highest rank down. The cluster's defaults are not among them.
func (s Set) Overlaps(p *Policy) []v1alpha1.PolicyOverlap {
	if len(p.problems) > 0 {
		return nil
	}
	var overlaps []v1alpha1.PolicyOverlap
	for _, other := range s {
		if other.name == "" || other.name == p.name || len(other.problems) > 0 || !intersect(p.selector, other.selector) {
			continue
		}
		overlap := v1alpha1.PolicyOverlap{Name: other.name, Wins: byRank(other, p) < 0}
		for _, name := range p.fields {
			if slices.Contains(other.fields, name) {
				overlap.Fields = append(overlap.Fields, name)
			}
		}
		overlaps = append(overlaps, overlap)
	}
	return overlaps
}

// intersect reports whether some set of labels matches both selectors. Keys are
// independent, so each is tested alone, with every kind of candidate: no label,
// each value that a requirement names, and a value that none names.
func intersect(a, b labels.Selector) bool {
	byKey := map[string][]labels.Requirement{}
	for _, selector := range []labels.Selector{a, b} {
		requirements, _ := selector.Requirements()
		for _, r := range requirements {
			byKey[r.Key()] = append(byKey[r.Key()], r)
		}
	}
	for key, requirements := range byKey {
		candidates := []labels.Set{{}, {key: "no label has this value"}}
		for _, r := range requirements {
			for _, value := range r.ValuesUnsorted() {
				candidates = append(candidates, labels.Set{key: value})
			}
		}
		all := labels.NewSelector().Add(requirements...)
		if !slices.ContainsFunc(candidates, func(w labels.Set) bool { return all.Matches(w) }) {
			return false
		}
	}
	return true
}
