package placement

import (
	"cmp"
	"slices"

	"github.com/gpuslice/gpuslice/extender/internal/ledger"
	"github.com/gpuslice/gpuslice/extender/internal/pack"
	"github.com/gpuslice/gpuslice/extender/internal/quota"
)

// largestCardMiB stands for the card of a pool that has no node yet.
const largestCardMiB = 288 << 10

// Charges returns what the pod would count for in a quota on each kind of card that it could run on, the smallest card first.
// If today's nodes and quotas would refuse it even when empty, they are for the cards that an autoscaler might add.
func (c *Candidate) Charges() (options []ledger.Charge, today bool) {
	unused := quota.Account{Quotas: c.account.Quotas}
	var kinds []pack.Kind
	isNew := func(kind pack.Kind) bool { return !slices.Contains(kinds, kind) }
	for n := range c.Nodes {
		if n.Inventory != nil && slices.ContainsFunc(n.Inventory.Kinds, isNew) && c.CouldRun(n) {
			kinds = append(kinds, n.Inventory.Kinds...)
		}
	}
	slices.SortFunc(kinds, func(a, b pack.Kind) int {
		return cmp.Or(cmp.Compare(a.UsableMiB, b.UsableMiB), cmp.Compare(a.Model, b.Model))
	})
	for _, kind := range slices.Compact(kinds) {
		charge := ledger.Charge{Product: kind.Model, Cards: c.demand.SizeOn(kind), Borrowed: c.Pod.MayBorrow}
		if c.Pod.Constraints.Limits.AcceptsModel(kind.Model) && unused.Excess(ledger.Charges{charge}) == nil {
			options = append(options, charge)
		}
	}
	if len(options) > 0 {
		return options, true
	}
	models := c.Pod.Constraints.Limits.Models
	if len(models) == 0 {
		// This name has no word, and so matches no model.
		models = []string{"?"}
	}
	for _, model := range models {
		options = append(options, ledger.Charge{Product: model, Cards: c.demand.SizeOn(pack.Kind{Model: model, UsableMiB: largestCardMiB})})
	}
	return options, false
}

// CouldRun reports whether the pod would run on a node that had no other share.
func (c *Candidate) CouldRun(n *ledger.NodeInfo) bool {
	return !c.placer.Evaluate(c.Pod.Demand, n.Inventory.Empty).Refused() && c.Allows(n) &&
		n.Node.Allocatable.Cover(c.Pod.Requests) && c.peers.allow(n.Node, nil)
}
