// Package quota works out what a namespace's GPUQuotas leave for a pod. Admission, placement,
// booking, resizes and the quotas' status all ask an Account, so they cannot disagree.
package quota

import (
	"slices"

	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/extender/internal/ledger"
	"github.com/gpuslice/gpuslice/extender/internal/pack"
)

// Account is a namespace's quotas, and what counts against them. One with no quota allows everything.
type Account struct {
	Quotas []*ledger.Quota
	// Used is taken, and Claimed is kept for waiting pods that go first.
	Used, Claimed ledger.Charges
}

// Booked returns the account of what a namespace's bound pods hold.
func Booked(s *ledger.Snapshot, namespace string) Account {
	return Account{Quotas: s.Quotas(namespace), Used: s.Usage(namespace).Booked}
}

// Open is Booked, with the reservations and holds too, bar kept places and the hold of one pod if that is not nil.
func Open(s *ledger.Snapshot, namespace string, except *ledger.Pod) Account {
	account := Booked(s, namespace)
	account.Used = account.Used.Plus(s.Usage(namespace).Assumed)
	if except != nil && s.Assumed(except) != nil {
		account.Used = account.Used.Minus(s.Assumed(except).Charges)
	}
	return account
}

// Claiming returns the account with more kept for others.
func (a Account) Claiming(charges ledger.Charges) Account {
	a.Claimed = a.Claimed.Plus(charges)
	return a
}

// Limits returns those that hold for a borrower, or for a pod within its namespace's own cards, with what is taken of each.
// Only the limit on all cards is lent: it holds for the pods that do not borrow, and with the loan added, for all together.
func (a Account) Limits(borrowing bool) (limits []pack.Limit) {
	a.eachLimit(borrowing, func(limit pack.Limit, _ bool) { limits = append(limits, limit) })
	return limits
}

func (a Account) eachLimit(borrowing bool, visit func(limit pack.Limit, own bool)) {
	for _, q := range a.Quotas {
		for _, limit := range q.Limits {
			if limit.Model == "" && !borrowing && (q.Borrowable > 0 || slices.ContainsFunc(a.Used, isBorrowed)) {
				limit.Used, limit.Claimed = Own(a.Used), Own(a.Claimed)
				visit(limit, true)
			}
			if limit.Model == "" {
				limit.Allowed += q.Borrowable
			}
			limit.Used, limit.Claimed = Sum(a.Used, limit.Model), Sum(a.Claimed, limit.Model)
			visit(limit, false)
		}
	}
}

// Excess returns the first limit that has no room for the charges, or nil.
func (a Account) Excess(charges ledger.Charges) (excess *pack.Excess) {
	a.eachLimit(false, func(limit pack.Limit, own bool) {
		need := Sum(charges, limit.Model)
		if own {
			need = Own(charges)
		}
		if excess == nil && need > 0 && need > limit.Left() {
			excess = &pack.Excess{Limit: limit, Need: need}
		}
	})
	return excess
}

// HasOwnCards reports whether the namespace has cards that are its own part, for which it may take loans back.
func (a Account) HasOwnCards() bool {
	return slices.ContainsFunc(a.Quotas, func(q *ledger.Quota) bool { return q.Spec.Cards != "" })
}

// Lends reports whether some quota lets the namespace borrow.
func (a Account) Lends() bool {
	return slices.ContainsFunc(a.Quotas, func(q *ledger.Quota) bool { return q.Borrowable > 0 })
}

// Preempts reports whether some quota lets a pod evict lower priorities of its namespace for their quota.
func (a Account) Preempts() bool {
	return slices.ContainsFunc(a.Quotas, func(q *ledger.Quota) bool { return q.Spec.Preemption == v1alpha1.PreemptLowerPriority })
}

// Choose takes what a pod would count for on each kind of card, and returns the first that is within
// all limits. If none is, it returns the one that misses by least, and the limit that it misses.
func (a Account) Choose(options []ledger.Charge, borrowing bool) (chosen ledger.Charges, nearest *pack.Excess) {
	for _, option := range options {
		option.Borrowed = borrowing
		excess := a.Excess(ledger.Charges{option})
		if excess == nil {
			return ledger.Charges{option}, nil
		}
		if nearest == nil || excess.Need-excess.Left() < nearest.Need-nearest.Left() {
			chosen, nearest = ledger.Charges{option}, excess
		}
	}
	return chosen, nearest
}

// Sum returns what some charges come to for a model, or for all if that is empty.
func Sum(charges ledger.Charges, model string) (sum pack.Cards) {
	for _, charge := range charges {
		if (pack.Limit{Model: model}).Counts(charge.Product) {
			sum += charge.Cards
		}
	}
	return sum
}

// Own returns what those of some charges come to that are not borrowed.
func Own(charges ledger.Charges) (sum pack.Cards) {
	for _, charge := range charges {
		if !charge.Borrowed {
			sum += charge.Cards
		}
	}
	return sum
}

func isBorrowed(charge ledger.Charge) bool { return charge.Borrowed }
