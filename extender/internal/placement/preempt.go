package placement

import (
	"cmp"
	"maps"
	"slices"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	extenderv1 "k8s.io/kube-scheduler/extender/v1"

	"github.com/gpuslice/gpuslice/extender/internal/ledger"
)

// A search for victims counts the pods that it sums and the cards that it tries. Past
// searchBudget it settles for the best plan so far, and past searchLimit for none.
const (
	searchBudget = 300_000
	searchLimit  = 5 * searchBudget
)

// The values of Plan.Obstacle. They follow a node's reason, and so have no comma.
const (
	affinityObstacle = "evicting pods would break a required pod affinity"
	sparedObstacle   = "the API server refuses to evict the pods of lower priority"
)

// Victims holds the pods that must leave each node, by its name.
type Victims = map[string]*extenderv1.MetaVictims

// Plan is one way to make room for a pod.
type Plan struct {
	// Node is nil if there is no way. Obstacle then says why not, if it is other than want of room.
	Node     *ledger.NodeInfo
	Obstacle string
	Victims  []*ledger.Pod
	// The costs leave out victims that are terminating anyway. Violations is of PodDisruptionBudgets.
	Violations      int64
	count           int
	highestPriority int32
}

func (p Plan) compare(q Plan) int {
	return cmp.Or(cmp.Compare(p.Violations, q.Violations), cmp.Compare(p.count, q.count), cmp.Compare(p.highestPriority, q.highestPriority))
}

func (p Plan) beats(q Plan) bool { return p.Node != nil && (q.Node == nil || p.compare(q) < 0) }

// preemptor searches a snapshot for one pod's victims.
//
// The scheduler has accepted each node that it looks at, as the node is or without the
// victims that the scheduler proposes. A further eviction can undo only one of the
// scheduler's checks, required pod affinity, so that is the one which is made again.
type preemptor struct {
	evaluator *Evaluator
	snapshot  *ledger.Snapshot
	pod       *ledger.Pod
	peers     *ledger.Peers
	// others are the pods whose victims would have left for nothing if they lost their peers.
	others []nominee
	work   int
}

type nominee struct {
	node  *ledger.Node
	peers *ledger.Peers
}

func (e *Evaluator) newPreemptor(s *ledger.Snapshot, pod *ledger.Pod) *preemptor {
	pr := &preemptor{evaluator: e, snapshot: s, pod: pod, peers: s.Peers(pod)}
	for n := range s.Nodes {
		others := slices.Clone(n.Nominees)
		for _, a := range n.Assumed {
			if len(a.Victims) > 0 {
				others = append(others, a.Pod)
			}
		}
		for _, other := range others {
			if other.Priority < pod.Priority || other.Is(pod) {
				continue
			}
			if peers := s.Peers(other); peers != nil {
				pr.others = append(pr.others, nominee{n.Node, peers})
			}
		}
	}
	return pr
}

func (pr *preemptor) keepsAffinity(n *ledger.NodeInfo, victims []*ledger.Pod) bool {
	return pr.peers.Allow(n.Node, victims) && !slices.ContainsFunc(pr.others, func(o nominee) bool {
		return slices.ContainsFunc(victims, o.peers.Has) && o.peers.Allow(o.node, nil) && !o.peers.Allow(o.node, victims)
	})
}

func (pr *preemptor) isPeer(p *ledger.Pod) bool {
	return pr.peers.Has(p) || slices.ContainsFunc(pr.others, func(o nominee) bool { return o.peers.Has(p) })
}

// FindVictims returns the cheapest plan that it finds for a share pod, which evicts no spared pod.
// proposed holds the nodes to look at, each with the victims that the scheduler picked by the node's
// totals. A node whose totals have room has none.
func (e *Evaluator) FindVictims(s *ledger.Snapshot, pod *ledger.Pod, proposed Victims, spared sets.Set[types.UID]) (best Plan) {
	pr := e.newPreemptor(s, pod)
	var obstacle string
	for _, name := range pr.order(proposed) {
		if pr.work > searchLimit || best.Node != nil && (pr.work > searchBudget || best.count == 0) {
			break
		}
		p := pr.plan(s.Node(name), proposed[name].Pods, spared)
		if obstacle = cmp.Or(obstacle, p.Obstacle); p.beats(best) {
			best = p
		}
	}
	if best.Node == nil {
		best.Obstacle = obstacle
	}
	return best
}

// order puts the nodes that are likely to cost least first, since the search may not reach the last.
func (pr *preemptor) order(proposed Victims) []string {
	leaving := make(map[string]int, len(proposed))
	for name := range proposed {
		leaving[name] = len(terminating(pr.snapshot.Node(name), pr.pod))
	}
	return slices.SortedFunc(maps.Keys(proposed), func(a, b string) int {
		p, q := proposed[a], proposed[b]
		return cmp.Or(cmp.Compare(leaving[b], leaving[a]), cmp.Compare(p.NumPDBViolations, q.NumPDBViolations),
			cmp.Compare(len(p.Pods), len(q.Pods)), cmp.Compare(a, b))
	})
}

// plan returns a way to make room on one node after which the pod can run there.
func (pr *preemptor) plan(n *ledger.NodeInfo, proposed []*extenderv1.MetaPod, spared sets.Set[types.UID]) Plan {
	if n.Unavailable() != "" {
		return Plan{}
	}
	s := pr.on(n, proposed)
	if len(s.required) == 0 && s.fitsWithout(nil) {
		// The pod fits by the ledger. If it does not by the scheduler, that knows of another obstacle.
		s.required, s.optional = s.optional, nil
	}
	isSpared := func(p *ledger.Pod) bool { return spared.Has(p.UID) && !p.Terminating }
	p := s.plan(isSpared)
	switch {
	case p.Node == nil && slices.ContainsFunc(n.Pods, isSpared) && s.plan(func(*ledger.Pod) bool { return false }).Node != nil:
		return Plan{Obstacle: sparedObstacle}
	case p.Node == nil, p.count > 0 && s.miscountsSpread():
		return Plan{}
	case pr.keepsAffinity(n, p.Victims):
		return p
	}
	// One peer that stays is enough, since the node lies in all of its own domains.
	best := Plan{Obstacle: affinityObstacle}
	for _, peer := range p.Victims {
		if pr.isPeer(peer) && pr.work <= searchLimit {
			if q := s.plan(func(v *ledger.Pod) bool { return peer.Is(v) || isSpared(v) }); q.beats(best) && pr.keepsAffinity(n, q.Victims) {
				best = q
			}
		}
	}
	return best
}

// miscountsSpread reports whether the scheduler's proposal cannot be relied on. Its dry run
// takes a terminating victim off a topology spread count in which that victim was not included.
func (s nodeSearch) miscountsSpread() bool {
	return s.pod.Constraints.MustSpread &&
		slices.ContainsFunc(s.required, func(p *ledger.Pod) bool { return p.Terminating && p.Namespace == s.pod.Namespace })
}

// Recheck returns those of a hold's victims that are still there, and whether its pod can run once they have left.
func (e *Evaluator) Recheck(s *ledger.Snapshot, hold *ledger.Assumption) (victims []*ledger.Pod, valid bool) {
	pr, n := e.newPreemptor(s, hold.Pod), s.Node(hold.Node)
	victims = slices.DeleteFunc(slices.Clone(n.Pods), func(p *ledger.Pod) bool { return !slices.ContainsFunc(hold.Victims, p.Is) })
	search := pr.on(n, nil)
	if n.Unavailable() != "" || !search.fitsWithout(victims) {
		return nil, false
	}
	victims = search.reprieve(victims)
	return victims, pr.keepsAffinity(n, victims)
}

// Draining reports whether pods that are terminating already will make room for a pod on one of the nodes.
func (e *Evaluator) Draining(s *ledger.Snapshot, pod *ledger.Pod, names ...string) bool {
	var pr *preemptor
	for _, name := range names {
		n := s.Node(name)
		leaving := terminating(n, pod)
		if len(leaving) == 0 || n.Unavailable() != "" {
			continue
		}
		if pr == nil {
			pr = e.newPreemptor(s, pod)
		}
		if pr.work <= searchBudget && pr.on(n, nil).fitsWithout(leaving) && pr.peers.Allow(n.Node, nil) {
			return true
		}
	}
	return false
}

// terminating returns the pods of lower priority that are leaving a node.
func terminating(n *ledger.NodeInfo, pod *ledger.Pod) []*ledger.Pod {
	return slices.DeleteFunc(slices.Clone(n.Pods), func(p *ledger.Pod) bool { return !p.Terminating || p.Priority >= pod.Priority })
}

func canPreempt(pod, victim *ledger.Pod) bool {
	return len(victim.Booked) > 0 && victim.Priority < pod.Priority
}
