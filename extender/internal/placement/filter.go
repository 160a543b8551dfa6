package placement

import (
	"cmp"
	"iter"
	"math"
	"slices"

	extenderv1 "k8s.io/kube-scheduler/extender/v1"

	"github.com/gpuslice/gpuslice/extender/internal/ledger"
	"github.com/gpuslice/gpuslice/extender/internal/pack"
)

// maxPreemptionCandidates bounds the nodes on which the extender looks for victims by itself. The scheduler's bound is the same.
const maxPreemptionCandidates = 100

// Result is Filter's answer.
type Result struct {
	// Best is nil if no node fits.
	Best *ledger.NodeInfo
	// Nodes names the best node alone, or every node that fits if the scheduler has preferences to weigh.
	Nodes []string
	// Refusals gives each node's reason, if no node fits.
	Refusals map[string]string
	// PreemptionCandidates names refused nodes on which pods of lower priority hold cards.
	PreemptionCandidates []string
}

// scoredNode is a node on which a pod fits.
type scoredNode struct {
	node       *ledger.NodeInfo
	affinity   int64
	evaluation pack.Evaluation
}

// beats is a total order, since random ties would scatter pods over equal nodes.
func (s scoredNode) beats(other scoredNode) bool {
	if other.node == nil {
		return true
	}
	order := cmp.Or(cmp.Compare(s.affinity, other.affinity), s.evaluation.Compare(other.evaluation))
	return order > 0 || order == 0 && s.node.Name < other.node.Name
}

// Filter finds the best of the named nodes for an unbound pod. They have passed the scheduler's own filters.
func (e *Evaluator) Filter(s *ledger.Snapshot, pod *ledger.Pod, names []string) Result {
	e.mu.Lock()
	defer e.mu.Unlock()
	if pod.Constraints.Invalid != "" {
		return e.refuse(s, pod, names)
	}
	e.placer(pod).Refresh(func(yield func(*pack.Node) bool) {
		s.Nodes(func(n *ledger.NodeInfo) bool { return n.Inventory == nil || yield(n.View) })
	})

	// Holds of lower priority give way only if they must, since their pods are about to be bound.
	for _, evaluate := range []evaluateFunc{e.evaluate, e.evaluateOutranking} {
		if result := choose(s, pod, names, evaluate); result.Best != nil {
			return result
		}
	}
	return e.refuse(s, pod, names)
}

type evaluateFunc func(*ledger.Pod, *ledger.NodeInfo) pack.Evaluation

// choose returns the zero value if no node fits.
func choose(s *ledger.Snapshot, pod *ledger.Pod, names []string, evaluate evaluateFunc) Result {
	var best scoredNode
	feasible := make([]string, 0, len(names))
	hasPreferences, affinity := pod.Constraints.HasPreferences, pod.Constraints.AffinityScorer()
	for _, name := range names {
		n := s.Node(name)
		evaluation := evaluate(pod, n)
		if evaluation.Refused() {
			continue
		}
		feasible = append(feasible, name)
		hasPreferences = hasPreferences || n.Node != nil && n.Node.PreferNoSchedule
		if scored := (scoredNode{node: n, affinity: affinity(n.Node), evaluation: evaluation}); scored.beats(best) {
			best = scored
		}
	}
	switch {
	case best.node == nil:
		return Result{}
	case hasPreferences:
		return Result{Best: best.node, Nodes: feasible}
	}
	return Result{Best: best.node, Nodes: []string{best.node.Name}}
}

func (e *Evaluator) evaluate(pod *ledger.Pod, n *ledger.NodeInfo) pack.Evaluation {
	return e.placer(pod).Evaluate(pod.Demand, e.view(pod, n, nil))
}

// evaluateOutranking is evaluate without the holds of lower priority.
func (e *Evaluator) evaluateOutranking(pod *ledger.Pod, n *ledger.NodeInfo) pack.Evaluation {
	return e.placer(pod).Evaluate(pod.Demand, e.view(pod, n, n.Outranked(pod)))
}

// refuse explains why a pod fits on none of the named nodes.
func (e *Evaluator) refuse(s *ledger.Snapshot, pod *ledger.Pod, names []string) Result {
	result := Result{Nodes: []string{}, Refusals: make(map[string]string, len(names))}
	var reasons pack.Reasons
	refusals := make([]pack.Refusal, len(names))
	for i, name := range names {
		n := s.Node(name)
		if reason := cmp.Or(pod.Constraints.Invalid, n.Unavailable()); reason != "" {
			result.Refusals[name] = reason
			continue
		}
		refusals[i] = e.evaluateOutranking(pod, n).Refusal
		reasons.Add(refusals[i])
		if refusals[i].Resolvable && len(result.PreemptionCandidates) < maxPreemptionCandidates &&
			slices.ContainsFunc(n.Pods, func(p *ledger.Pod) bool { return canPreempt(pod, p) }) {
			result.PreemptionCandidates = append(result.PreemptionCandidates, n.Name)
		}
	}
	for i, refusal := range refusals {
		if refusal.Refused() {
			result.Refusals[names[i]] = reasons.Text(refusal)
		}
	}
	return result
}

// Score rates the named nodes, in their order. Only the node on which the pod has a hold gets the top score.
func (e *Evaluator) Score(s *ledger.Snapshot, pod *ledger.Pod, names []string) extenderv1.HostPriorityList {
	const top = extenderv1.MaxExtenderPriority
	e.mu.Lock()
	defer e.mu.Unlock()
	list, evaluations := make(extenderv1.HostPriorityList, len(names)), make([]pack.Evaluation, len(names))
	for i, name := range names {
		list[i].Host, evaluations[i] = name, e.evaluate(pod, s.Node(name))
	}
	scoreByPenalty(evaluations)
	worst, best := math.Inf(1), math.Inf(-1)
	for i, name := range names {
		if s.Node(name).Assumes(pod.UID) {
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

// FindNode returns the best of the named nodes, bar the exceptions, that has room for a share pod,
// or nil. The scheduler has not filtered them, so it checks selectors, taints, CPU and memory too.
func (e *Evaluator) FindNode(s *ledger.Snapshot, pod *ledger.Pod, names iter.Seq[string], except []string) *ledger.NodeInfo {
	e.mu.Lock()
	defer e.mu.Unlock()
	var best scoredNode
	matches, affinity := pod.Constraints.NodeMatcher(), pod.Constraints.AffinityScorer()
	for name := range names {
		n := s.Node(name)
		if n.Inventory == nil || slices.Contains(except, name) {
			continue
		}
		view := e.view(pod, n, n.Outranked(pod))
		if evaluation := e.placer(pod).Evaluate(pod.Demand, view); !evaluation.Refused() && view.Hosts(pod.Demand) {
			if scored := (scoredNode{node: n, affinity: affinity(n.Node), evaluation: evaluation}); scored.beats(best) && matches(n.Node) {
				best = scored
			}
		}
	}
	return best.node
}
