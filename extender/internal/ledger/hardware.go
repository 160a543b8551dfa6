package ledger

import (
	"cmp"
	"maps"
	"reflect"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/extender/internal/pack"
)

// Machine is what the ledger keeps of a Node.
type Machine struct {
	name        string
	labels      map[string]string
	taints      []corev1.Taint
	allocatable pack.Host
	// shunned marks a node with a PreferNoSchedule taint.
	shunned bool
}

// NewMachine digests a Node.
func NewMachine(node *corev1.Node) *Machine {
	m := &Machine{
		name:        node.Name,
		labels:      make(map[string]string, len(node.Labels)),
		taints:      node.Spec.Taints,
		allocatable: hostOf(node.Status.Allocatable),
		shunned: slices.ContainsFunc(node.Spec.Taints, func(taint corev1.Taint) bool {
			return taint.Effect == corev1.TaintEffectPreferNoSchedule
		}),
	}
	for key, value := range node.Labels {
		m.labels[intern(key)] = intern(value)
	}
	return m
}

// node returns as much of the Node as selectors read.
func (m *Machine) node() *corev1.Node {
	return &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: m.name, Labels: m.labels}}
}

// Inventory is what the ledger keeps of a GPUNode.
type Inventory struct {
	name string
	// closed says why the node offers no card, if its agent says so.
	closed string
	// cards have nothing booked. sights is in the same order.
	cards  []pack.Card
	sights []sight
}

// sight is what a container sees of a card's memory.
type sight struct {
	totalMiB int64
	// trimmed marks a card whose driver shows a container only its share.
	trimmed bool
}

// NewInventory digests a GPUNode.
func NewInventory(node *v1alpha1.GPUNode) *Inventory {
	count := len(node.Status.Cards)
	inv := &Inventory{name: node.Name, cards: make([]pack.Card, count), sights: make([]sight, count)}
	switch ready := meta.FindStatusCondition(node.Status.Conditions, v1alpha1.GPUNodeReady); {
	case ready == nil:
		inv.closed = "GPUNode is not ready"
	case ready.Status != metav1.ConditionTrue:
		inv.closed = "GPUNode is not ready (" + ready.Reason + ")"
	}
	for i, card := range node.Status.Cards {
		var withheld string
		switch {
		case inv.closed != "":
			withheld = "not offered"
		case card.State != v1alpha1.CardReady:
			withheld = cmp.Or(strings.ToLower(string(card.State)), "not ready")
		case card.UUID == "":
			withheld = "without a UUID"
		case slices.Contains(node.Spec.CordonedCards, card.UUID):
			withheld = "cordoned"
		}
		inv.cards[i] = pack.Card{
			UUID:       intern(card.UUID),
			Model:      intern(card.Model),
			UsableMiB:  card.UsableMemoryMiB,
			ForeignMiB: card.ForeignMemoryMiB,
			Withheld:   withheld,
			WholeOnly:  card.Levels.Memory == v1alpha1.MemoryLevelNone,
			Distances:  card.Distances,
		}
		inv.sights[i] = sight{
			totalMiB: max(card.TotalMemoryMiB, card.UsableMemoryMiB, 1),
			trimmed:  card.Levels.Memory == v1alpha1.MemoryLevelDriver,
		}
	}
	return inv
}

// index returns the position of a card, or -1.
func (inv *Inventory) index(uuid string) int {
	for i := range inv.cards {
		if inv.cards[i].UUID == uuid {
			return i
		}
	}
	return -1
}

// SetMachine takes in a Node that was added or changed.
func (l *Ledger) SetMachine(m *Machine) { setPart(l, m.name, machineOf, m) }

// DeleteMachine takes out a Node. What is booked on it stays as long as the pods do.
func (l *Ledger) DeleteMachine(m *Machine) { setPart(l, m.name, machineOf, nil) }

// ReplaceMachines takes in the list of all Nodes.
func (l *Ledger) ReplaceMachines(list []*Machine, _ Version) {
	replaceParts(l, list, func(m *Machine) string { return m.name }, machineOf)
}

// SetInventory takes in a GPUNode that was added or changed.
func (l *Ledger) SetInventory(inv *Inventory) { setPart(l, inv.name, inventoryOf, inv) }

// DeleteInventory takes out a GPUNode. What is booked on its cards stays as long as the pods do.
func (l *Ledger) DeleteInventory(inv *Inventory) { setPart(l, inv.name, inventoryOf, nil) }

// ReplaceInventories takes in the list of all GPUNodes.
func (l *Ledger) ReplaceInventories(list []*Inventory, _ Version) {
	replaceParts(l, list, func(inv *Inventory) string { return inv.name }, inventoryOf)
}

// part is one of the two records that describe a node.
type part interface{ Machine | Inventory }

func machineOf(n *node) **Machine     { return &n.machine }
func inventoryOf(n *node) **Inventory { return &n.inventory }

func setPart[P part](l *Ledger, name string, field func(*node) **P, value *P) {
	l.mu.Lock()
	defer l.mu.Unlock()
	n := l.node(name)
	// Most updates are heartbeats, which must not wake anybody.
	if value == nil || !reflect.DeepEqual(*field(n), value) {
		*field(n) = value
		l.roomOn(n)
	}
}

func replaceParts[P part](l *Ledger, list []*P, name func(*P) string, field func(*node) **P) {
	listed := make(map[string]bool, len(list))
	for _, value := range list {
		listed[name(value)] = true
		setPart(l, name(value), field, value)
	}
	l.mu.Lock()
	known := slices.Collect(maps.Keys(l.nodes))
	l.mu.Unlock()
	for _, name := range known {
		if !listed[name] {
			setPart(l, name, field, nil)
		}
	}
}
