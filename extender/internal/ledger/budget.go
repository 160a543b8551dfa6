package ledger

import (
	policyv1 "k8s.io/api/policy/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
)

// Budget is what the ledger keeps of a PodDisruptionBudget.
type Budget struct {
	namespace, name string
	selector        labels.Selector
	allowed         int32
}

// NewBudget digests a PodDisruptionBudget.
func NewBudget(budget *policyv1.PodDisruptionBudget) *Budget {
	selector, err := metav1.LabelSelectorAsSelector(budget.Spec.Selector)
	if err != nil {
		selector = labels.Nothing()
	}
	return &Budget{namespace: budget.Namespace, name: budget.Name, selector: selector, allowed: budget.Status.DisruptionsAllowed}
}

// SetBudget takes in a budget that was added or changed.
func (l *Ledger) SetBudget(b *Budget) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.setBudget(b)
}

// DeleteBudget takes out a budget.
func (l *Ledger) DeleteBudget(b *Budget) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if delete(l.budgets[b.namespace], b.name); len(l.budgets[b.namespace]) == 0 {
		delete(l.budgets, b.namespace)
	}
}

// ReplaceBudgets takes in the list of all budgets.
func (l *Ledger) ReplaceBudgets(list []*Budget, _ Version) {
	l.mu.Lock()
	defer l.mu.Unlock()
	clear(l.budgets)
	for _, b := range list {
		l.setBudget(b)
	}
}

func (l *Ledger) setBudget(b *Budget) {
	if l.budgets[b.namespace] == nil {
		l.budgets[b.namespace] = map[string]*Budget{}
	}
	l.budgets[b.namespace][b.name] = b
}

// violations counts the share pods among the victims that no budget has room for.
func (l *Ledger) violations(victims []*Pod) (count int64) {
	spent := map[*Budget]int32{}
	for _, victim := range victims {
		budgets := l.budgets[victim.Namespace]
		if len(budgets) == 0 || len(victim.booked) == 0 {
			continue
		}
		violates, set := false, victim.labels.set()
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
