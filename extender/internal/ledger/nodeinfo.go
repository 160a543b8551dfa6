package ledger

import (
	"slices"

	"k8s.io/apimachinery/pkg/types"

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
	// Assumed holds the reservations and holds of pods that are yet to be bound, and growing the reservations of those that are.
	Assumed, growing []*Assumption
	// Nominees are the share pods among nominated that have no hold or reservation anywhere.
	Nominees []*Pod
	// Pods are bound here. The nominated are waiting for room here.
	Pods, nominated []*Pod
	// FreedAt is the last Generation that may have made room here.
	FreedAt uint64
}

func (n *NodeInfo) clone() *NodeInfo {
	c := *n
	c.Pods, c.nominated, c.Assumed = slices.Clone(n.Pods), slices.Clone(n.nominated), slices.Clone(n.Assumed)
	c.growing = slices.Clone(n.growing)
	return &c
}

func (n *NodeInfo) empty() bool {
	return n.Node == nil && n.Inventory == nil && len(n.Pods)+len(n.nominated)+len(n.Assumed) == 0
}

func (n *NodeInfo) addPod(pod *Pod) {
	if pod.Bound() {
		n.Pods = append(n.Pods, pod)
	} else {
		n.nominated = append(n.nominated, pod)
	}
}

func (n *NodeInfo) removePod(pod *Pod) {
	n.Pods, n.nominated = slices.DeleteFunc(n.Pods, pod.Is), slices.DeleteFunc(n.nominated, pod.Is)
}

// Assumes reports whether a pod has a hold or a reservation here.
func (n *NodeInfo) Assumes(uid types.UID) bool {
	return slices.ContainsFunc(n.Assumed, func(a *Assumption) bool { return a.Pod.UID == uid })
}

// Outranked returns the pods whose holds here give way to a pod.
func (n *NodeInfo) Outranked(by *Pod) (pods []*Pod) {
	for _, a := range n.Assumed {
		if !a.Reserved && a.Pod.Priority < by.Priority {
			pods = append(pods, a.Pod)
		}
	}
	return pods
}

// Unavailable says why the node offers no card at all, or returns "".
func (n *NodeInfo) Unavailable() string {
	if n.Inventory == nil {
		return "node has no GPUNode (the gpuslice agent has not reported its cards)"
	}
	return n.Inventory.notReady
}

// ViewFor returns View without the victims, and without the pod's own hold, which a new placement replaces.
func (n *NodeInfo) ViewFor(pod *Pod, victims []*Pod) *pack.Node {
	return n.Without(func(p *Pod) bool { return pod.Is(p) || slices.ContainsFunc(victims, p.Is) })
}

// Without returns View as it would be without some pods, bound or assumed. It
// sums from scratch, so no count can drift.
func (n *NodeInfo) Without(absent func(*Pod) bool) *pack.Node {
	var cards []pack.Card
	if n.Inventory != nil {
		cards = slices.Clone(n.Inventory.Cards)
	}
	var taken, allocatable pack.Host
	take := func(pod *Pod, host pack.Host, grants []share.Grant, kept bool) {
		if absent(pod) {
			return
		}
		taken = taken.Plus(host)
		for _, g := range grants {
			if i := cardIndex(cards, g.UUID); i >= 0 {
				cards[i].Booked = cards[i].Booked.Plus(g.Use)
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
		take(pod, pod.requests.host(), pod.Booked, false)
	}
	for _, a := range n.Assumed {
		take(a.Pod, a.Pod.requests.host(), a.booked, len(a.Victims) > 0)
	}
	for _, a := range n.growing {
		take(a.Pod, pack.Host{}, a.growth(), false)
	}
	if n.Node != nil {
		allocatable = n.Node.allocatable.host()
	}
	return pack.NewNode(cards, allocatable.Minus(taken))
}

// cardIndex returns the position of a card, or -1.
func cardIndex(cards []pack.Card, uuid string) int {
	return slices.IndexFunc(cards, func(card pack.Card) bool { return card.UUID == uuid })
}
