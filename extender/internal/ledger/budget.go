package ledger

import (
	"maps"
	"slices"

	policyv1 "k8s.io/api/policy/v1"
	"k8s.io/apimachinery/pkg/labels"
)

// Budget is what the ledger keeps of a PodDisruptionBudget.
type Budget struct {
	namespace, name string
	selector        labels.Selector
	allowed         int32
}

// NewBudget returns the record of a PodDisruptionBudget.
func NewBudget(budget *policyv1.PodDisruptionBudget) *Budget {
	return &Budget{namespace: budget.Namespace, name: budget.Name, selector: selectorOf(budget.Spec.Selector), allowed: budget.Status.DisruptionsAllowed}
}

// SetBudget records a budget that was added or changed.
func (l *Ledger) SetBudget(b *Budget) { l.swapBudget(b, b) }

// DeleteBudget removes a budget.
func (l *Ledger) DeleteBudget(b *Budget) { l.swapBudget(b) }

// swapBudget removes the budget of old's name and adds others. Snapshots share the budgets, so it writes to a copy.
func (l *Ledger) swapBudget(old *Budget, added ...*Budget) {
	l.mu.Lock()
	defer l.mu.Unlock()
	others := slices.DeleteFunc(slices.Clone(l.base.budgets[old.namespace]), func(b *Budget) bool { return b.name == old.name })
	l.base.budgets = maps.Clone(l.base.budgets)
	if l.base.budgets[old.namespace] = append(others, added...); len(others)+len(added) == 0 {
		delete(l.base.budgets, old.namespace)
	}
}

// ReplaceBudgets records the list of all budgets.
func (l *Ledger) ReplaceBudgets(list []*Budget, _ Version) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.base.budgets = map[string][]*Budget{}
	for _, b := range list {
		l.base.budgets[b.namespace] = append(l.base.budgets[b.namespace], b)
	}
}

// Violations counts the victims whose eviction would break a budget.
func (s *Snapshot) Violations(victims []*Pod) (count int64) {
	spent := map[*Budget]int32{}
	for _, victim := range victims {
		budgets := s.budgets[victim.Namespace]
		if len(budgets) == 0 {
			continue
		}
		set, violates := victim.labelSet(), false
		for _, b := range budgets {
			if b.selector.Matches(set) {
				spent[b]++
				violates = violates || spent[b] > b.allowed
			}
		}
		if violates {
			count++
		}
	}
	return count
}
