package ledger

import (
	"cmp"
	"slices"

	"k8s.io/apimachinery/pkg/types"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/extender/internal/pack"
)

// node is one page of the ledger.
type node struct {
	name string
	// machine and inventory are nil while there is no Node or no GPUNode of this name.
	machine   *Machine
	inventory *Inventory
	// pods are bound here, and nominees are to be once room is made.
	pods, nominees []*Pod
	claims         []*claim
	// view caches current. Every change to the above clears it.
	view *pack.Node
}

func (n *node) unused() bool {
	return n.machine == nil && n.inventory == nil && len(n.pods)+len(n.nominees)+len(n.claims) == 0
}

// put enters a pod that is bound or nominated here, in place of its earlier version.
func (n *node) put(pod *Pod) {
	n.remove(pod.UID)
	if pod.node != "" {
		n.pods = append(n.pods, pod)
	} else {
		n.nominees = append(n.nominees, pod)
	}
}

func (n *node) remove(uid types.UID) {
	named := func(pod *Pod) bool { return pod.UID == uid }
	n.pods, n.nominees = slices.DeleteFunc(n.pods, named), slices.DeleteFunc(n.nominees, named)
	n.view = nil
}

// current returns the node with all that is booked, reserved and held on it.
func (n *node) current() *pack.Node {
	if n.view == nil {
		n.view = n.without(nobody)
	}
	return n.view
}

func nobody(*Pod) bool { return false }

// without returns the node as it would be if some of its bound pods had left.
// It sums afresh, so no count can drift.
func (n *node) without(left func(*Pod) bool) *pack.Node {
	var cards []pack.Card
	if n.inventory != nil {
		cards = slices.Clone(n.inventory.cards)
	}
	var taken pack.Host
	take := func(host pack.Host, grants []share.Grant) {
		taken = taken.Plus(host)
		if n.inventory == nil {
			return
		}
		for _, g := range grants {
			if i := n.inventory.index(g.UUID); i >= 0 {
				cards[i].Booked = cards[i].Booked.Plus(g.Use)
			}
		}
	}
	for _, pod := range n.pods {
		if left(pod) {
			continue
		}
		take(pod.host, pod.booked)
		if pod.unreadable {
			for i := range cards {
				cards[i].Withheld = "in use by pod " + pod.String() + " whose allocation cannot be read"
			}
		}
	}
	for _, c := range n.claims {
		take(c.pod.host, c.booked)
	}
	var allocatable pack.Host
	if n.machine != nil {
		allocatable = n.machine.allocatable
	}
	return pack.NewNode(cards, allocatable.Minus(taken))
}

// closed says why the node offers no card at all, if that is so.
func (n *node) closed() string {
	if n.inventory == nil {
		return "node has no GPUNode (the gpuslice agent has not reported its cards)"
	}
	return n.inventory.closed
}

// viewFor returns the node as one pod finds it.
func (l *Ledger) viewFor(pod *Pod, n *node) *pack.Node {
	return l.yieldToNominees(pod, n, n.current())
}

// yieldToNominees takes from a view of a node the cards that are being cleared
// for pods that go before this one. The scheduler does the same with the node's totals.
func (l *Ledger) yieldToNominees(pod *Pod, n *node, view *pack.Node) *pack.Node {
	var cleared *pack.Node
	for _, nominee := range n.nominees {
		// Of two equals that are nominated to one node, the first to come is served.
		rank := cmp.Compare(nominee.priority, pod.priority)
		before := rank > 0 || rank == 0 && pod.wish.nominated != n.name
		if !before || nominee.UID == pod.UID || !nominee.Shares() || l.claims[nominee.UID] != nil {
			continue
		}
		if cleared == nil {
			cleared = n.without(func(p *Pod) bool { return p.leaving })
		}
		if placement, refusal := l.placer(nominee).Place(nominee.demand, cleared); !refusal.Refused() {
			cleared, view = cleared.With(placement), view.With(placement)
		}
	}
	return view
}
