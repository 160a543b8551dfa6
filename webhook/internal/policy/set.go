package policy

import (
	"cmp"
	"slices"

	"k8s.io/apimachinery/pkg/labels"
)

// Set is the policies of one namespace, from the highest rank down. It is never
// changed once it is made. The zero value holds no policy.
type Set struct {
	ranked []*Policy
}

// NewSet ranks a namespace's policies above the cluster's defaults, which may be nil.
func NewSet(defaults *Policy, policies ...*Policy) Set {
	ranked := slices.SortedFunc(slices.Values(policies), byRank)
	if defaults != nil {
		ranked = append(ranked, defaults)
	}
	return Set{ranked: ranked}
}

func byRank(a, b *Policy) int {
	return cmp.Or(cmp.Compare(b.priority, a.priority), cmp.Compare(a.name, b.name))
}

// For merges the policies that cover a pod with these labels.
func (s Set) For(podLabels map[string]string) *Effective {
	merged := &Effective{}
	for _, p := range s.ranked {
		if !p.selector.Matches(labels.Set(podLabels)) {
			continue
		}
		if len(p.problems) > 0 {
			merged.Ignored = append(merged.Ignored, p.source)
			continue
		}
		if p.dryRun && merged.Trial == nil {
			trial := &Effective{}
			trial.inherit(merged)
			merged.Trial = trial
		}
		if !p.dryRun {
			merged.inherit(&p.settings)
		}
		if merged.Trial != nil {
			merged.Trial.inherit(&p.settings)
		}
	}
	return merged
}
