package ledger

import (
	"cmp"
	"math"

	"github.com/gpuslice/gpuslice/extender/internal/pack"
)

// Choice is the answer to a pod and a list of nodes.
type Choice struct {
	// Nodes holds the best node alone, or every node that fits if the
	// scheduler has preferences to weigh.
	Nodes []string
	// Refusals gives each node's reason, if no node fits.
	Refusals map[string]string
}

// bid is a node on which a pod fits.
type bid struct {
	node   *node
	liking int64
	score  float64
}

// beats is a total order, since random ties would scatter pods over equal nodes.
func (b bid) beats(other bid) bool {
	if other.node == nil {
		return true
	}
	if order := cmp.Or(cmp.Compare(b.liking, other.liking), cmp.Compare(b.score, other.score)); order != 0 {
		return order > 0
	}
	return b.node.name < other.node.name
}

// Choose finds the pod's best place among the named nodes, and holds it. The pod is not bound.
func (l *Ledger) Choose(pod *Pod, names []string) Choice {
	if pod.wish.fault != "" {
		refusals := make(map[string]string, len(names))
		for _, name := range names {
			refusals[name] = pod.wish.fault
		}
		return Choice{Refusals: refusals}
	}

	l.mu.Lock()
	defer l.mu.Unlock()
	l.liftHold(pod.UID)
	placer := l.placer(pod)
	placer.Survey(l.views)

	var best bid
	fitting := make([]string, 0, len(names))
	soft, liking := pod.wish.soft, pod.wish.liking()
	for _, name := range names {
		n := l.page(name)
		verdict := placer.Judge(pod.demand, l.viewFor(pod, n))
		if verdict.Refused() {
			continue
		}
		fitting = append(fitting, name)
		soft = soft || n.machine != nil && n.machine.shunned
		if b := (bid{node: n, liking: liking(n.machine), score: verdict.Score}); b.beats(best) {
			best = b
		}
	}
	if best.node == nil {
		return l.refuse(pod, names)
	}
	l.hold(pod, best.node, l.viewFor(pod, best.node))
	if soft {
		return Choice{Nodes: fitting}
	}
	return Choice{Nodes: []string{best.node.name}}
}

// page returns the named node, or a blank one that is not entered in the ledger.
func (l *Ledger) page(name string) *node {
	if n := l.nodes[name]; n != nil {
		return n
	}
	return &node{name: name}
}

func (l *Ledger) refuse(pod *Pod, names []string) Choice {
	var reasons pack.Reasons
	var crowded []string
	refusals := make([]pack.Refusal, len(names))
	for i, name := range names {
		n := l.page(name)
		if n.closed() != "" {
			continue
		}
		refusals[i] = l.placer(pod).Judge(pod.demand, l.viewFor(pod, n)).Refusal
		reasons.Add(refusals[i])
		if refusals[i].Resolvable && len(crowded) < preemptionCandidates && n.yieldsTo(pod) {
			crowded = append(crowded, n.name)
		}
	}
	texts := make(map[string]string, len(names))
	for i, name := range names {
		if refusals[i].Refused() {
			texts[name] = reasons.Text(refusals[i])
		} else {
			texts[name] = l.page(name).closed()
		}
	}
	l.noteRefusal(pod, names, crowded)
	return Choice{Refusals: texts}
}

// Rank scores the named nodes from 0 to top, in their order. The node that
// Choose holds for the pod is alone in getting top.
func (l *Ledger) Rank(pod *Pod, names []string, top int64) []int64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	var held string
	if c := l.claims[pod.UID]; c != nil {
		held = c.node.name
	}
	verdicts := make([]pack.Verdict, len(names))
	worst, best := math.Inf(1), math.Inf(-1)
	for i, name := range names {
		verdicts[i] = l.placer(pod).Judge(pod.demand, l.viewFor(pod, l.page(name)))
		if name != held && !verdicts[i].Refused() {
			worst, best = min(worst, verdicts[i].Score), max(best, verdicts[i].Score)
		}
	}
	ranks := make([]int64, len(names))
	for i, verdict := range verdicts {
		switch {
		case names[i] == held:
			ranks[i] = top
		case !verdict.Refused() && best > worst:
			ranks[i] = int64(float64(top-1) * (verdict.Score - worst) / (best - worst))
		}
	}
	return ranks
}
