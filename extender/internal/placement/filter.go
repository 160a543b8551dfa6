package placement

import (
	"cmp"
	"math"
	"slices"

	extenderv1 "k8s.io/kube-scheduler/extender/v1"

	"github.com/gpuslice/gpuslice/extender/internal/ledger"
	"github.com/gpuslice/gpuslice/extender/internal/pack"
)

// Result is Filter's answer.
type Result struct {
	// Best is nil if no node fits.
	Best *ledger.Assumption
	// Nodes names the best node alone, or every node that fits if the scheduler has preferences to weigh.
	Nodes []string
	// Refusals gives each node's reason, if no node fits. On the Resolvable, other pods are what is in the way.
	Refusals   map[string]string
	Resolvable []string
}

// scoredNode is a node's answer to a pod.
type scoredNode struct {
	pack.Evaluation
	node     *ledger.NodeInfo
	affinity int64
}

// beats is a total order, since random ties would scatter pods over equal nodes.
func (s scoredNode) beats(other scoredNode) bool {
	if other.node == nil {
		return true
	}
	order := cmp.Or(cmp.Compare(s.affinity, other.affinity), s.Compare(other.Evaluation))
	return order > 0 || order == 0 && s.node.Name < other.node.Name
}

func (c *Candidate) score(n *ledger.NodeInfo, absent []*ledger.Pod) scoredNode {
	scored := scoredNode{node: n, Evaluation: c.placer.Evaluate(c.demand, c.view(n, absent))}
	if c.preferred != nil && n.Node != nil && !scored.Refused() {
		scored.affinity = c.preferred.Score(n.Node.Object())
	}
	return scored
}

// Filter finds the best of the named nodes, which have passed the scheduler's own filters.
func (c *Candidate) Filter(names []string) Result {
	nodes := make([]*ledger.NodeInfo, len(names))
	for i, name := range names {
		nodes[i] = c.Node(name)
	}
	// Holds of lower priority give way only if they must, since their pods are about to be bound.
	for _, outranking := range []bool{false, true} {
		if result := c.choose(nodes, outranking); result.Best != nil {
			return result
		}
	}
	return c.refuse(nodes)
}

func (c *Candidate) choose(nodes []*ledger.NodeInfo, outranking bool) Result {
	var best scoredNode
	feasible, hasPreferences := make([]string, 0, len(nodes)), c.Pod.Constraints.HasPreferences
	for _, n := range nodes {
		var absent []*ledger.Pod
		if outranking {
			absent = outranked(n, c.Pod)
		}
		scored := c.score(n, absent)
		if scored.Refused() {
			continue
		}
		feasible = append(feasible, n.Name)
		hasPreferences = hasPreferences || n.PreferNoSchedule
		if scored.beats(best) {
			best = scored
		}
	}
	if best.node == nil || c.Pod.Constraints.Invalid != "" {
		return Result{}
	}
	if !hasPreferences {
		feasible = []string{best.node.Name}
	}
	place, _ := c.Fit(best.node)
	return Result{Best: place, Nodes: feasible}
}

// refuse explains why the pod fits on none of the nodes.
func (c *Candidate) refuse(nodes []*ledger.NodeInfo) Result {
	result := Result{Nodes: []string{}, Refusals: make(map[string]string, len(nodes))}
	var reasons pack.Reasons
	refusals := make([]pack.Refusal, len(nodes))
	for i, n := range nodes {
		if reason := cmp.Or(c.Pod.Constraints.Invalid, Unavailable(n)); reason != "" {
			result.Refusals[n.Name] = reason
			continue
		}
		refusals[i] = c.score(n, outranked(n, c.Pod)).Refusal
		reasons.Add(refusals[i])
		if refusals[i].Resolvable {
			result.Resolvable = append(result.Resolvable, n.Name)
		}
	}
	for i, refusal := range refusals {
		if refusal.Refused() {
			result.Refusals[nodes[i].Name] = reasons.Text(refusal)
		}
	}
	return result
}

// Unavailable says why a node offers no card at all, or returns "".
func Unavailable(n *ledger.NodeInfo) string {
	if n.Inventory == nil {
		return "node has no GPUNode (the gpuslice agent has not reported its cards)"
	}
	return n.Inventory.NotReady
}

// Score rates the named nodes, in their order. Only the node on which the pod has a hold gets the top score.
func (c *Candidate) Score(names []string) extenderv1.HostPriorityList {
	const top = extenderv1.MaxExtenderPriority
	list, evaluations := make(extenderv1.HostPriorityList, len(names)), make([]pack.Evaluation, len(names))
	for i, name := range names {
		list[i].Host = name
		evaluations[i] = c.placer.Evaluate(c.demand, c.view(c.Node(name), nil))
	}
	scoreByPenalty(evaluations)
	worst, best := math.Inf(1), math.Inf(-1)
	for i, name := range names {
		if c.Node(name).Assumes(c.Pod) {
			list[i].Score = top
		} else if !evaluations[i].Refused() {
			worst, best = min(worst, evaluations[i].Score), max(best, evaluations[i].Score)
		}
	}
	for i, evaluation := range evaluations {
		if list[i].Score != top && !evaluation.Refused() && best > worst {
			list[i].Score = int64(float64(top-1) * (evaluation.Score - worst) / (best - worst))
		}
	}
	return list
}

// scoreByPenalty replaces each score by the rank of its penalty, if those differ. The scheduler's scale has no room for both.
func scoreByPenalty(evaluations []pack.Evaluation) {
	var penalties []pack.Penalty
	for _, evaluation := range evaluations {
		if i, found := slices.BinarySearch(penalties, evaluation.Penalty); !found && !evaluation.Refused() {
			penalties = slices.Insert(penalties, i, evaluation.Penalty)
		}
	}
	if len(penalties) < 2 {
		return
	}
	for i := range evaluations {
		rank, _ := slices.BinarySearch(penalties, evaluations[i].Penalty)
		evaluations[i].Score = -float64(rank)
	}
}
