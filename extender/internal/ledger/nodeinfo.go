package ledger

import (
	"math"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/extender/internal/pack"
)

var noCards = pack.NewNode(nil, pack.Host{})

// NodeInfo is all that the ledger knows of one node.
type NodeInfo struct {
	Name string
	// View holds the node's cards and its free CPU and memory, after every booking, reservation and hold.
	View *pack.Node
	// Node and Inventory are nil while there is no Node or no GPUNode of this name.
	Node      *Node
	Inventory *Inventory
	// Pods are bound here. The Nominated have no share, and wait for room here. The queue holds a share pod's room.
	Pods, Nominated []*Pod
	Assumed         []*Assumption
	// Repelling marks a node with a tenant that has required anti-affinity, and PreferNoSchedule one with a taint of that effect.
	Repelling, PreferNoSchedule bool
	// lowest is the lowest priority of a pod that has cards here, and yielding marks a node where one holds them on other terms than pack.Fixed.
	lowest   int32
	yielding bool
}

func (n *NodeInfo) clone() *NodeInfo {
	c := *n
	c.Pods, c.Nominated, c.Assumed = slices.Clone(n.Pods), slices.Clone(n.Nominated), slices.Clone(n.Assumed)
	return &c
}

func (n *NodeInfo) empty() bool {
	return n.Node == nil && n.Inventory == nil && len(n.Pods)+len(n.Nominated)+len(n.Assumed) == 0
}

func (n *NodeInfo) add(pod *Pod) {
	if pod.Bound() {
		n.Pods = append(n.Pods, pod)
	} else {
		n.Nominated = append(n.Nominated, pod)
	}
}

// Remove takes a pod off a node that is being edited.
func (n *NodeInfo) Remove(pod *Pod) {
	n.Pods = slices.DeleteFunc(n.Pods, pod.Is)
	n.Nominated = slices.DeleteFunc(n.Nominated, pod.Is)
}

// refresh works out what follows from an edit.
func (n *NodeInfo) refresh() {
	n.Pods = slices.DeleteFunc(n.Pods, func(p *Pod) bool { return p.Lingers })
	if n.Inventory != nil {
		for _, pod := range n.Inventory.deleted {
			if !slices.ContainsFunc(n.Pods, pod.Is) {
				n.Pods = append(n.Pods, pod)
			}
		}
	}
	n.View, n.Repelling = n.Without(nil), false
	for pod := range n.Tenants {
		n.Repelling = n.Repelling || len(pod.Repels()) > 0
	}
	n.PreferNoSchedule = n.Node != nil && slices.ContainsFunc(n.Node.Taints, func(t corev1.Taint) bool { return t.Effect == corev1.TaintEffectPreferNoSchedule })
	n.lowest, n.yielding = math.MaxInt32, false
	for _, pod := range n.Pods {
		if len(pod.Booked) > 0 {
			n.lowest, n.yielding = min(n.lowest, pod.Priority), n.yielding || pod.Tenure() != pack.Fixed
		}
	}
}

// MayYield is a quick test that is false for a node on which no share could be evicted for a pod.
func (n *NodeInfo) MayYield(to *Pod) bool { return n.yielding || n.lowest < to.Priority }

// Cards returns the installed cards, with nothing booked.
func (n *NodeInfo) Cards() []pack.Card {
	if n.Inventory == nil {
		return nil
	}
	return n.Inventory.Empty.Cards()
}

// CardIndex returns the position of a card, or -1.
func (n *NodeInfo) CardIndex(uuid string) int {
	return slices.IndexFunc(n.Cards(), func(card pack.Card) bool { return card.UUID == uuid })
}

// Card returns one of the cards whose size is known, or nil.
func (n *NodeInfo) Card(uuid string) *pack.Card {
	if i := n.CardIndex(uuid); i >= 0 && n.Cards()[i].UsableMiB > 0 {
		return &n.Cards()[i]
	}
	return nil
}

// Assumes reports whether a pod has a hold or a reservation here.
func (n *NodeInfo) Assumes(pod *Pod) bool {
	return slices.ContainsFunc(n.Assumed, func(a *Assumption) bool { return a.Pod.Is(pod) })
}

// Tenants yields the pods that are bound or about to be, each with its cards.
func (n *NodeInfo) Tenants(yield func(*Pod, []share.Grant) bool) {
	for _, pod := range n.Pods {
		if !yield(pod, pod.Booked) {
			return
		}
	}
	for _, a := range n.Assumed {
		if !a.Pod.Bound() && !a.Kept && !yield(a.Pod, a.Booked) {
			return
		}
	}
}

// FreeTotals returns what the tenants leave of the node's totals, bar the absent.
func (n *NodeInfo) FreeTotals(absent []*Pod) (free Totals) {
	if n.Node != nil {
		free = n.Node.Allocatable
	}
	for pod := range n.Tenants {
		if !pod.In(absent) {
			free = free.Minus(pod.Requests)
		}
	}
	return free
}

// Without returns View as it would be without some pods, bound or assumed. It sums from scratch, so no count can drift.
func (n *NodeInfo) Without(absent []*Pod) *pack.Node {
	cards := slices.Clone(n.Cards())
	take := func(pod *Pod, grants []share.Grant, kept bool) {
		if pod.In(absent) {
			return
		}
		for _, g := range grants {
			if i := n.CardIndex(g.UUID); i >= 0 {
				cards[i].Book(g.Use, pod.Tenure())
				if kept {
					cards[i].KeptMiB += g.MemoryMiB
				}
			}
		}
		for i := 0; pod.unreadable && i < len(cards); i++ {
			// Other namespaces read this, so it names no pod.
			cards[i].Withheld = "in use by a pod whose allocation cannot be read"
		}
	}
	for _, pod := range n.Pods {
		take(pod, pod.Booked, false)
	}
	for _, a := range n.Assumed {
		take(a.Pod, a.Added(), a.Kept || len(a.Victims) > 0)
	}
	return pack.NewNode(cards, n.FreeTotals(absent).host())
}
