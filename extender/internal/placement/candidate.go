package placement

import (
	"slices"

	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/extender/internal/ledger"
	"github.com/gpuslice/gpuslice/extender/internal/pack"
	"github.com/gpuslice/gpuslice/extender/internal/quota"
)

// Candidate is an unbound pod in a trial. Its own hold never counts against it.
type Candidate struct {
	Trial
	Pod *ledger.Pod

	placer  *pack.Placer
	account quota.Account
	// demand fits only on cards that keep the pod within the account.
	demand    *pack.Demand
	required  nodeaffinity.RequiredNodeAffinity
	preferred *nodeaffinity.PreferredSchedulingTerms
	peers     *peers
	// foes is nil until repelled needs it.
	foes []foe
}

// Account returns a pod's quotas with what the others have taken of them, or must be left.
func (t Trial) Account(pod *ledger.Pod) quota.Account {
	return quota.Open(t.Snapshot, pod.Namespace, pod).Claiming(t.kept)
}

// For returns a pod as a candidate for the trial's nodes.
func (t Trial) For(pod *ledger.Pod) *Candidate {
	rules := pod.Constraints.NodeRules
	c := &Candidate{
		Trial: t, Pod: pod, placer: t.packer,
		account:  t.Account(pod),
		required: nodeaffinity.NewRequiredNodeAffinity(rules.NodeSelector, rules.Affinity),
		peers:    newPeers(t.Snapshot, pod),
	}
	c.demand = pod.Demand.WithTenure(pod.Tenure()).Within(c.account.Limits(pod.Borrowing))
	if pod.Constraints.Spread {
		c.placer = t.spreader
	}
	if pod.Constraints.HasPreferences && rules.Affinity != nil && rules.Affinity.NodeAffinity != nil {
		// If the terms are wrong, the scheduler fails the pod and gives the reason.
		c.preferred, _ = nodeaffinity.NewPreferredSchedulingTerms(rules.Affinity.NodeAffinity.PreferredDuringSchedulingIgnoredDuringExecution)
	}
	c.placer.Refresh(func(yield func(*pack.Node) bool) {
		t.Nodes(func(n *ledger.NodeInfo) bool { return n.Inventory == nil || yield(n.View) })
	})
	return c
}

// Fit chooses the pod's cards on a node from which the victims have left, or says why there are none.
// It takes room that is held for pods of lower priority only if there is no other.
func (c *Candidate) Fit(n *ledger.NodeInfo, victims ...*ledger.Pod) (*ledger.Assumption, pack.Refusal) {
	demand := c.demandWithout(victims)
	placement, refusal := c.placer.Place(demand, c.view(n, victims))
	var displaced []*ledger.Pod
	if lower := outranked(n, c.Pod); refusal.Refused() && len(lower) > 0 {
		displaced = lower
		placement, refusal = c.placer.Place(demand, c.view(n, slices.Concat(victims, displaced)))
	}
	if refusal.Refused() {
		return nil, refusal
	}
	a := ledger.NewAssumption(c.Pod, n, placement)
	a.Victims, a.Displaced = victims, displaced
	return a, refusal
}

// HasRoom reports whether a node's cards and totals, and the quota, have room for the pod once the victims have left.
func (c *Candidate) HasRoom(n *ledger.NodeInfo, victims []*ledger.Pod) bool {
	c.summed += len(n.Pods) + len(victims)
	return c.hasTotals(n, victims) && !c.placer.Check(c.demandWithout(victims), c.view(n, slices.Concat(victims, outranked(n, c.Pod)))).Refused()
}

// demandWithout returns the pod's demand within what its quota has left once the victims have gone.
func (c *Candidate) demandWithout(victims []*ledger.Pod) *pack.Demand {
	if len(victims) == 0 || len(c.account.Quotas) == 0 {
		return c.demand
	}
	account := c.account
	for _, victim := range victims {
		if victim.Namespace == c.Pod.Namespace {
			account.Used = account.Used.Minus(c.Node(victim.Node).Charges(victim, victim.Booked))
		}
	}
	return c.demand.Within(account.Limits(c.Pod.Borrowing))
}

// view returns what a node offers the pod without some others.
func (c *Candidate) view(n *ledger.NodeInfo, absent []*ledger.Pod) *pack.Node {
	view := n.View
	if len(absent) > 0 || n.Assumes(c.Pod) {
		absent = append(slices.Clip(absent), c.Pod)
		view = n.Without(absent)
	}
	return view.WithSiblings(c.siblings(n, absent))
}

// siblings counts, on each card, the pods that the pod's card anti-affinity keeps it from. It returns nil if it has none.
func (c *Candidate) siblings(n *ledger.NodeInfo, absent []*ledger.Pod) []int {
	rule := c.demand.AntiAffinity()
	if rule == "" || c.Pod.Controller == "" {
		return nil
	}
	counts := make([]int, len(n.Cards()))
	for other, grants := range n.Tenants {
		// The card of a sibling that is leaving is the best one for its replacement, if they may overlap.
		leaving := other.Terminating && rule == share.AntiAffinityPreferred
		if other.Controller != c.Pod.Controller || other.Namespace != c.Pod.Namespace || leaving || other.In(absent) {
			continue
		}
		for _, g := range grants {
			if i := n.CardIndex(g.UUID); i >= 0 {
				counts[i]++
			}
		}
	}
	return counts
}

// outranked returns the pods whose holds on a node give way to a pod.
func outranked(n *ledger.NodeInfo, by *ledger.Pod) (pods []*ledger.Pod) {
	for _, a := range n.Assumed {
		if givesWay(a, by) {
			pods = append(pods, a.Pod)
		}
	}
	return pods
}

func givesWay(a *ledger.Assumption, to *ledger.Pod) bool {
	switch holder := a.Pod; {
	case a.Reserved, holder.Bound(), holder.Gang != "" && !a.Kept, to.ReplacesIdle:
		// A gang that lost one place might have started in the others.
		return false
	case holder.Borrowing != to.Borrowing:
		// Pods that have left for a borrower must not have left for nothing.
		return holder.Borrowing && (a.Kept || len(a.Victims) == 0)
	}
	return a.Pod.Priority < to.Priority
}
