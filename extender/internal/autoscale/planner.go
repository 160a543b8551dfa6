// Package autoscale makes up for what node autoscalers cannot see. Cluster Autoscaler and Karpenter
// add up each node's resources and call no extender, so they buy no node for a pod whose room is split
// over cards, and remove nodes whose shares no other card would take.
//
// Its decisions are functions of a snapshot. It has no client: it returns what is to be written.
package autoscale

import (
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/gpuslice/gpuslice/extender/internal/ledger"
)

const (
	// unblockDelay keeps a node's annotations from changing with each pod, since every change makes the scheduler retry pods.
	unblockDelay = 30 * time.Second
	// removalTurn is how long a node may go before others get their turn. An autoscaler that has not
	// removed it by then has a reason, such as a disruption budget or a pool at its minimum.
	removalTurn = 30 * time.Minute
	// nominationTimeout outlasts a hold, and the scheduler's longest backoff.
	nominationTimeout = 30 * time.Second
)

// timers holds since when each key has been in a set without a break.
type timers[K comparable] map[K]time.Time

func (t timers[K]) update(keys sets.Set[K], now time.Time) timers[K] {
	next := make(timers[K], len(keys))
	for key := range keys {
		since, running := t[key]
		if !running {
			since = now
		}
		next[key] = since
	}
	return next
}

// ScaleDown decides on which nodes scale-down is blocked. The zero value is ready for use.
type ScaleDown struct {
	removable timers[string]
	// passedOver holds when each node's last turn ran out.
	passedOver map[string]time.Time
}

// Plan returns the nodes to block and those to unblock. The blocks must be written first.
func (d *ScaleDown) Plan(s *ledger.Snapshot, waiters []*ledger.Pod, now time.Time) (block, unblock []string) {
	removable := removableNodes(s, waiters, d.passedOver)
	d.removable = d.removable.update(removable, now)
	passedOver := map[string]time.Time{}
	for _, n := range roomsOf(s) {
		if passedOver[n.Name] = d.passedOver[n.Name]; removable.Has(n.Name) && now.Sub(d.removable[n.Name]) >= removalTurn {
			passedOver[n.Name] = now
		}
		switch scaling := n.Node.Scaling; {
		case len(n.shares) == 0, removable.Has(n.Name) && now.Sub(d.removable[n.Name]) >= unblockDelay:
			if scaling.Annotated {
				unblock = append(unblock, n.Name)
			}
		case !removable.Has(n.Name) && !scaling.Blocked && !scaling.Draining:
			block = append(block, n.Name)
		}
	}
	d.passedOver = passedOver
	return block, unblock
}

// Nominations finds the nominations that hide demand: autoscalers skip a pod that has a
// nominated node. The zero value is ready for use.
type Nominations struct{ idle timers[nomination] }

type nomination struct {
	pod  types.UID
	node string
}

// Stale returns the waiters that have long been nominated to a node on which no place is held for them and no pod is leaving.
func (n *Nominations) Stale(s *ledger.Snapshot, waiters []*ledger.Pod, now time.Time) (stale []*ledger.Pod) {
	idle := sets.New[nomination]()
	for _, pod := range waiters {
		key := nomination{pod.UID, pod.Constraints.NominatedNode}
		if key.node == "" || makesRoom(s.Node(key.node), pod) {
			continue
		}
		idle.Insert(key)
		if since, running := n.idle[key]; running && now.Sub(since) >= nominationTimeout {
			stale = append(stale, pod)
		}
	}
	n.idle = n.idle.update(idle, now)
	return stale
}

func makesRoom(n *ledger.NodeInfo, pod *ledger.Pod) bool {
	for _, other := range n.Pods {
		if other.Terminating && other.Priority < pod.Priority {
			return true
		}
	}
	return n.Assumes(pod.UID)
}
