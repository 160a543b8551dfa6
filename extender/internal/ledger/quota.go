package ledger

import (
	"cmp"
	"maps"
	"slices"

	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/extender/internal/pack"
)

// Quota is what the ledger keeps of a GPUQuota.
type Quota struct {
	*v1alpha1.GPUQuota
	limits []pack.Limit
}

// NewQuota returns the record of a GPUQuota.
func NewQuota(quota *v1alpha1.GPUQuota) *Quota {
	q := &Quota{GPUQuota: quota}
	add := func(model string, amount v1alpha1.CardCount) {
		// The CRD refuses what cannot be read. Such an amount would allow nothing.
		cards, _ := share.ParseQuantity(string(amount))
		q.limits = append(q.limits, pack.Limit{Quota: quota.Name, Model: model, Allowed: pack.Cards(cards.ScaledValue(resource.Nano))})
	}
	if quota.Spec.Cards != "" {
		add("", quota.Spec.Cards)
	}
	for _, m := range quota.Spec.Models {
		add(m.Model, m.Cards)
	}
	return q
}

// Account is a namespace's quotas, and what it has taken of the cards. Only a namespace that has a quota has one.
type Account struct {
	// Quotas is sorted by name.
	Quotas []*Quota
	// booked is by product name, which is empty for cards that no GPUNode describes.
	booked  map[string]pack.Cards
	assumed []*Assumption
}

// Account returns a namespace's account, or nil if it has no quota.
func (s *Snapshot) Account(namespace string) *Account { return s.accounts[namespace] }

// Accounts yields each namespace that has a quota.
func (s *Snapshot) Accounts(yield func(string, *Account) bool) { maps.All(s.accounts)(yield) }

// Booked returns what the bound pods hold of a model, or of all if that is empty.
func (a *Account) Booked(model string) (sum pack.Cards) {
	for product, cards := range a.booked {
		if (pack.Limit{Model: model}).Counts(product) {
			sum += cards
		}
	}
	return sum
}

// Limits returns the limits of all the quotas, with what the bound pods hold of each.
func (a *Account) Limits() (limits []pack.Limit) {
	for _, q := range a.Quotas {
		for _, limit := range q.limits {
			limit.Used = a.Booked(limit.Model)
			limits = append(limits, limit)
		}
	}
	return limits
}

// Limits returns the limits of a namespace, with its bookings, reservations and holds
// taken off them, bar the hold of one pod if that is not nil.
func (s *Snapshot) Limits(namespace string, except *Pod) []pack.Limit {
	account := s.accounts[namespace]
	if account == nil {
		return nil
	}
	taken := Account{Quotas: account.Quotas, booked: maps.Clone(account.booked)}
	for _, a := range account.assumed {
		if except == nil || !except.Is(a.Pod) {
			taken.assume(s.Node(a.Node), a)
		}
	}
	return taken.Limits()
}

// add counts a pod's grants on a node, or takes them off if sign is -1.
func (a *Account) add(n *NodeInfo, pod *Pod, grants []share.Grant, sign pack.Cards) {
	cards := n.installed()
	for _, g := range grants {
		// The GPUNode may only be late, so a card that it lacks counts for as much as it could.
		product, size := "", cmp.Or(pod.mostOfACard, pack.WholeCard)
		if i := cardIndex(cards, g.UUID); i >= 0 && cards[i].UsableMiB > 0 {
			product, size = cards[i].Model, cards[i].Kind().Size(g.Use)
		}
		a.booked[product] += sign * size
	}
}

// assume counts an assumption, in place of what its pod holds already.
func (a *Account) assume(n *NodeInfo, assumption *Assumption) {
	a.add(n, assumption.Pod, assumption.booked, 1)
	a.add(n, assumption.Pod, assumption.Pod.Booked, -1)
}

func (n *NodeInfo) installed() []pack.Card {
	if n.Inventory == nil {
		return nil
	}
	return n.Inventory.Cards
}

// withinQuota reports whether an assumption, in place of its pod's hold, passes no limit to which it adds.
func (l *Ledger) withinQuota(a *Assumption) bool {
	if l.base.accounts[a.Pod.Namespace] == nil {
		return true
	}
	s, own := l.snapshot(), Account{booked: map[string]pack.Cards{}}
	own.add(s.Node(a.Node), a.Pod, a.booked, 1)
	return !slices.ContainsFunc(s.Limits(a.Pod.Namespace, a.Pod), func(limit pack.Limit) bool {
		need := own.Booked(limit.Model)
		return need > 0 && need > limit.Left()
	})
}

// Kinds returns the kinds of card that are installed, the smallest first.
func (s *Snapshot) Kinds() []pack.Kind {
	return slices.SortedFunc(maps.Keys(s.kinds), func(a, b pack.Kind) int {
		return cmp.Or(cmp.Compare(a.UsableMiB, b.UsableMiB), cmp.Compare(a.Model, b.Model))
	})
}

// recount updates the sums of a new snapshot, which it still shares with the last, for the nodes that were edited since.
func (s *Snapshot) recount(last *Snapshot, edited map[string]*NodeInfo) {
	changes := tally{before: last.accounts}
	var ownsKinds bool
	for name, n := range edited {
		old := last.Node(name)
		changes.count(old, -1)
		changes.count(n, 1)
		if old.Inventory == n.Inventory {
			continue
		}
		if !ownsKinds {
			s.kinds, ownsKinds = maps.Clone(s.kinds), true
		}
		for _, card := range n.installed() {
			s.kinds[card.Kind()]++
		}
		for _, card := range old.installed() {
			if s.kinds[card.Kind()]--; s.kinds[card.Kind()] == 0 {
				delete(s.kinds, card.Kind())
			}
		}
	}
	if changes.after != nil {
		s.accounts = changes.after
	}
}

// tally changes accounts that snapshots share, by copying each at its first change.
type tally struct{ before, after map[string]*Account }

func (t *tally) edit(namespace string) *Account {
	shared := t.before[namespace]
	if shared == nil {
		return nil
	}
	if t.after == nil {
		t.after = maps.Clone(t.before)
	}
	if t.after[namespace] == shared {
		t.after[namespace] = &Account{Quotas: shared.Quotas, booked: maps.Clone(shared.booked), assumed: slices.Clone(shared.assumed)}
	}
	return t.after[namespace]
}

// count adds a node to the accounts, or takes it off if sign is -1.
func (t *tally) count(n *NodeInfo, sign pack.Cards) {
	if len(t.before) == 0 {
		return
	}
	for _, pod := range n.Pods {
		if account := t.edit(pod.Namespace); account != nil {
			account.add(n, pod, pod.Booked, sign)
		}
	}
	for _, a := range slices.Concat(n.Assumed, n.growing) {
		switch account := t.edit(a.Pod.Namespace); {
		case account == nil:
		case sign > 0:
			account.assumed = append(account.assumed, a)
		default:
			account.assumed = slices.DeleteFunc(account.assumed, func(other *Assumption) bool { return other == a })
		}
	}
}

// SetQuota records a GPUQuota that was added or changed.
func (l *Ledger) SetQuota(q *Quota) { l.swapQuotas(q.is, q) }

// DeleteQuota removes a GPUQuota.
func (l *Ledger) DeleteQuota(q *Quota) { l.swapQuotas(q.is) }

// ReplaceQuotas records the list of all GPUQuotas.
func (l *Ledger) ReplaceQuotas(list []*Quota, _ Version) {
	l.swapQuotas(func(*Quota) bool { return true }, list...)
}

func (q *Quota) is(other *Quota) bool { return q.Namespace == other.Namespace && q.Name == other.Name }

// swapQuotas removes some quotas and adds others. A namespace that gets its first is summed from scratch.
func (l *Ledger) swapQuotas(removed func(*Quota) bool, added ...*Quota) {
	l.mu.Lock()
	defer l.mu.Unlock()
	s, byNamespace := l.snapshot(), map[string][]*Quota{}
	for namespace, account := range s.accounts {
		if kept := slices.DeleteFunc(slices.Clone(account.Quotas), removed); len(kept) > 0 {
			byNamespace[namespace] = kept
		}
	}
	for _, q := range added {
		byNamespace[q.Namespace] = append(byNamespace[q.Namespace], q)
	}
	l.base.accounts = make(map[string]*Account, len(byNamespace))
	opened := tally{before: map[string]*Account{}}
	for namespace, quotas := range byNamespace {
		slices.SortFunc(quotas, func(a, b *Quota) int { return cmp.Compare(a.Name, b.Name) })
		account := &Account{Quotas: quotas, booked: map[string]pack.Cards{}}
		if old := s.accounts[namespace]; old != nil {
			account.booked, account.assumed = old.booked, old.assumed
		} else {
			opened.before[namespace] = account
		}
		l.base.accounts[namespace] = account
	}
	for n := range s.Nodes {
		opened.count(n, 1)
	}
	maps.Copy(l.base.accounts, opened.after)
}
