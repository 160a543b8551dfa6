package ledger

import (
	"reflect"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/extender/internal/pack"
)

// Node is what the ledger keeps of a Node.
type Node struct {
	name        string
	labels      map[string]string
	taints      []corev1.Taint
	allocatable resources
	// PreferNoSchedule marks a node with a taint of that effect.
	PreferNoSchedule bool
	// Scaling is nil with autoscaling off.
	Scaling *NodeScaling
}

// NewNode returns the record of a Node.
func NewNode(node *corev1.Node) *Node {
	n := &Node{
		name:             node.Name,
		labels:           make(map[string]string, len(node.Labels)),
		taints:           node.Spec.Taints,
		allocatable:      resourcesOf(node.Status.Allocatable),
		PreferNoSchedule: slices.ContainsFunc(node.Spec.Taints, func(t corev1.Taint) bool { return t.Effect == corev1.TaintEffectPreferNoSchedule }),
	}
	for key, value := range node.Labels {
		n.labels[intern(key)] = intern(value)
	}
	return n
}

// object returns as much of the Node as selectors read.
func (n *Node) object() *corev1.Node {
	return &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: n.name, Labels: n.labels}}
}

// Inventory is what the ledger keeps of a GPUNode.
type Inventory struct {
	name string
	// notReady says why the node offers no card, if its agent says so.
	notReady string
	// Cards have nothing booked. memory is in the same order.
	Cards  []pack.Card
	memory []visibleMemory
	// healthy holds the UUIDs of the cards that are not Unhealthy.
	healthy []string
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
	inv := &Inventory{name: node.Name}
	inv.Cards, inv.notReady = pack.CardsOf(node)
	for i, card := range node.Status.Cards {
		if card.State != v1alpha1.CardUnhealthy {
			inv.healthy = append(inv.healthy, inv.Cards[i].UUID)
		}
		inv.memory = append(inv.memory, visibleMemory{
			totalMiB:  max(card.TotalMemoryMiB, card.UsableMemoryMiB, 1),
			shareOnly: card.Levels.Memory == v1alpha1.MemoryLevelDriver,
		})
	}
	return inv
}

// SetNode records a Node that was added or changed.
func (l *Ledger) SetNode(node *Node) { setRecord(l, node.name, nodeField, node) }

// DeleteNode removes a Node. What is booked on it stays as long as the pods do.
func (l *Ledger) DeleteNode(node *Node) { setRecord(l, node.name, nodeField, nil) }

// ReplaceNodes records the list of all Nodes.
func (l *Ledger) ReplaceNodes(list []*Node, _ Version) {
	replaceRecords(l, list, func(node *Node) string { return node.name }, nodeField)
}

// SetInventory records a GPUNode that was added or changed.
func (l *Ledger) SetInventory(inv *Inventory) { setRecord(l, inv.name, inventoryField, inv) }

// DeleteInventory removes a GPUNode. What is booked on its cards stays as long as the pods do.
func (l *Ledger) DeleteInventory(inv *Inventory) { setRecord(l, inv.name, inventoryField, nil) }

// ReplaceInventories records the list of all GPUNodes.
func (l *Ledger) ReplaceInventories(list []*Inventory, _ Version) {
	replaceRecords(l, list, func(inv *Inventory) string { return inv.name }, inventoryField)
}

func nodeField(n *NodeInfo) **Node           { return &n.Node }
func inventoryField(n *NodeInfo) **Inventory { return &n.Inventory }

func setRecord[R Node | Inventory](l *Ledger, name string, field func(*NodeInfo) **R, record *R) {
	l.mu.Lock()
	defer l.mu.Unlock()
	// Most updates are heartbeats, which must not wake any pod.
	if !reflect.DeepEqual(*field(l.node(name)), record) {
		*field(l.markFreed(l.edit(name))) = record
	}
}

func replaceRecords[R Node | Inventory](l *Ledger, list []*R, name func(*R) string, field func(*NodeInfo) **R) {
	listed := map[string]*R{}
	for _, record := range list {
		listed[name(record)] = record
		setRecord(l, name(record), field, record)
	}
	for known := range l.Snapshot().Names {
		setRecord(l, known, field, listed[known])
	}
}
