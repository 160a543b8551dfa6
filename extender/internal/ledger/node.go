package ledger

import (
	"math"
	"reflect"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/extender/internal/pack"
)

// Node is what the ledger keeps of a Node.
type Node struct {
	Name        string
	Labels      map[string]string
	Taints      []corev1.Taint
	Allocatable Totals
	// Extras holds what is allocatable of the other resources.
	Extras map[corev1.ResourceName]int64
	// Scaling is nil with autoscaling off.
	Scaling *NodeScaling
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

// NewNode returns the record of a Node.
func NewNode(node *corev1.Node) *Node {
	n := &Node{
		Name:        node.Name,
		Labels:      make(map[string]string, len(node.Labels)),
		Taints:      node.Spec.Taints,
		Allocatable: totalsOf(node.Status.Allocatable),
		Extras:      extrasOf(node.Status.Allocatable),
	}
	for key, value := range node.Labels {
		n.Labels[intern(key)] = intern(value)
	}
	if node.Spec.Unschedulable {
		// The scheduler does not wait for the node controller to add this.
		n.Taints = append(slices.Clip(n.Taints), corev1.Taint{Key: corev1.TaintNodeUnschedulable, Effect: corev1.TaintEffectNoSchedule})
	}
	return n
}

// Object returns as much of the Node as selectors read.
func (n *Node) Object() *corev1.Node {
	return &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: n.Name, Labels: n.Labels}}
}

// Inventory is what the ledger keeps of a GPUNode.
type Inventory struct {
	name string
	// NotReady says why the node offers no card, if its agent says so.
	NotReady string
	// Empty holds the cards with nothing booked.
	Empty *pack.Node
	// Kinds holds those of the cards whose size is known, each once.
	Kinds []pack.Kind
	// Healthy holds the UUIDs of the cards that are not Unhealthy.
	Healthy []string
	// memory is in the order of the cards.
	memory []visibleMemory
	// deleted holds the pods that the API server no longer has, and whose containers still run.
	deleted []*Pod
}

// visibleMemory is what a container sees of a card's memory.
type visibleMemory struct {
	totalMiB int64
	// shareOnly marks a card whose driver shows a container only its share. So does the gate, but a container
	// can miss its gate, so the node agent raises the fraction of those that get one.
	shareOnly bool
}

// NewInventory returns the record of a GPUNode.
func NewInventory(node *v1alpha1.GPUNode) *Inventory {
	cards, notReady := pack.CardsOf(node)
	inv := &Inventory{name: node.Name, NotReady: notReady, Empty: pack.NewNode(cards, pack.Host{})}
	for i, card := range node.Status.Cards {
		if card.State != v1alpha1.CardUnhealthy {
			inv.Healthy = append(inv.Healthy, cards[i].UUID)
		}
		if kind := cards[i].Kind(); kind.UsableMiB > 0 && !slices.Contains(inv.Kinds, kind) {
			inv.Kinds = append(inv.Kinds, kind)
		}
		inv.memory = append(inv.memory, visibleMemory{
			totalMiB:  max(card.TotalMemoryMiB, card.UsableMemoryMiB, 1),
			shareOnly: card.Levels.Memory == v1alpha1.MemoryLevelDriver,
		})
	}
	for _, d := range node.Status.DeletedPods {
		// Nothing outranks such a pod, as it cannot be evicted again.
		pod := &Pod{
			NamespacedName: types.NamespacedName{Namespace: d.Namespace, Name: d.Name}, UID: types.UID(d.UID), Node: node.Name,
			Priority: math.MaxInt32, Terminating: true, Lingers: true, Stuck: notReady != "",
		}
		for _, card := range d.Cards {
			pod.Booked = append(pod.Booked, share.Grant{UUID: card.UUID, Use: share.Use{MemoryMiB: card.MemoryMiB, ComputeMilli: card.ComputeMilli}})
		}
		inv.deleted = append(inv.deleted, pod)
	}
	return inv
}

// feedNodes returns the Feed of a record that each node has one of. What is booked on a node outlasts both.
func feedNodes[R Node | Inventory](l *Ledger, name func(*R) string, field func(*NodeInfo) **R) Feed[*R] {
	put := func(node string, record *R) {
		l.mu.Lock()
		same := reflect.DeepEqual(*field(l.node(node)), record)
		l.mu.Unlock()
		// Most updates are heartbeats, which must cause no work.
		if !same {
			defer l.change()()
			*field(l.edit(node)) = record
		}
	}
	return Feed[*R]{
		Set:    func(record *R) { put(name(record), record) },
		Delete: func(record *R) { put(name(record), nil) },
		Replace: func(list []*R, _ Version) {
			listed := map[string]*R{}
			for _, record := range list {
				listed[name(record)] = record
				put(name(record), record)
			}
			for known := range l.Snapshot().Nodes {
				put(known.Name, listed[known.Name])
			}
		},
	}
}
