package ledger

import (
	"time"

	corev1 "k8s.io/api/core/v1"
)

// PodScaling is what only autoscaling needs to know of a share pod. Package autoscale fills it in.
type PodScaling struct {
	// Replacement is the unbound pod that would follow a bound one if its node were drained. A DaemonSet's pod has none.
	Replacement *Pod
	// RepelsStandIns marks a pod whose label keeps stand-ins off its node.
	RepelsStandIns bool
	// Cards is the most cards that one container asks for.
	Cards int
	// Refused marks a pod that, at its last try, passed the scheduler's filters on some node and was refused by the extender.
	Refused      bool
	WaitingSince time.Time
	// ScaleUp is the pod's condition of that type, or nil. Failures counts the nodes that were of no use to it.
	ScaleUp  *corev1.PodCondition
	Failures int
}

// NodeScaling is what only autoscaling needs to know of a node. Package autoscale fills it in.
type NodeScaling struct {
	Created time.Time
	// Started is the node as it will be without its start-up taint. It is nil if there is no such taint.
	Started *Node
	// NoCardsTaint marks a node with that taint, and Draining one that an autoscaler is removing.
	NoCardsTaint, Draining bool
	// Annotated marks a node on which gpuslice has blocked scale-down, and Blocked one on which that block is still whole.
	Annotated, Blocked bool
	// Pinned marks a node on which somebody else has blocked it.
	Pinned bool
}

// Totals is an amount of a node's resources, which is all that an autoscaler sees of its room.
type Totals resources

// FreeTotals returns what the bound and assumed pods leave of the node's totals. There must be a Node.
func (n *NodeInfo) FreeTotals() Totals {
	free := Totals(n.Node.allocatable)
	for _, pod := range n.Pods {
		free = free.Minus(pod)
	}
	for _, a := range n.Assumed {
		free = free.Minus(a.Pod)
	}
	return free
}

// Minus returns the totals less a pod's requests.
func (t Totals) Minus(pod *Pod) Totals {
	for i, amount := range pod.requests {
		t[i] -= amount
	}
	return t
}

// Admit reports whether the totals cover a pod's requests.
func (t Totals) Admit(pod *Pod) bool {
	for i, amount := range pod.requests {
		if amount > 0 && amount > t[i] {
			return false
		}
	}
	return true
}
