// Package pack decides where a pod's shares go: whether they fit on a node, on
// which of its cards, and how good that node is beside the others. It takes
// plain state and returns values, so the extender and the simulator run the
// same code.
//
// A [Node] and a [Demand] are immutable. A [Placer] holds a strategy, what it
// has learnt of the workload, and the scratch space that keeps a decision free
// of allocation.
package pack

import (
	"hash/maphash"
	"slices"

	"github.com/gpuslice/gpuslice/api/share"
)

// Host is an amount of a node's own CPU and memory.
type Host struct {
	CPUMilli  int64
	MemoryMiB int64
}

// Minus returns what is left of h after g, and never less than zero.
func (h Host) Minus(g Host) Host {
	return Host{CPUMilli: max(h.CPUMilli-g.CPUMilli, 0), MemoryMiB: max(h.MemoryMiB-g.MemoryMiB, 0)}
}

// Node is the state of one node at one moment. A change makes a new Node.
type Node struct {
	cards []Card
	// free holds Free of each card.
	free []share.Use
	// most holds the most memory that any card has free, and the most compute.
	most share.Use
	host Host
	// room is the sum of the cards' room, and emptyCards the number with all of it.
	room       float64
	emptyCards int
	// used is the part of the node's cards that shares hold, in cards.
	used float64
	// held splits their booked memory by tenure, in cards.
	held [tenures]float64
	// measured is true if every card knows its distance to every other.
	measured bool
	// uniform is true if the cards differ only in their names, bookings and distances, and all pods on them book compute.
	uniform bool
	// siblings is nil but in a node from WithSiblings.
	siblings []int
	// state is equal for nodes that differ only in the names of their cards.
	state uint64
}

// NewNode returns a node with these cards and this much free CPU and memory.
// It keeps cards, which the caller must not change afterwards.
func NewNode(cards []Card, free Host) *Node {
	n := &Node{
		cards:    cards,
		free:     make([]share.Use, len(cards)),
		host:     free.Minus(Host{}),
		measured: true,
		uniform:  true,
	}
	h := newHash()
	maphash.WriteComparable(&h, n.host)
	for i := range cards {
		c := &cards[i]
		n.free[i] = c.Free()
		n.most = n.most.Max(n.free[i])
		n.room += room(c, n.free[i])
		n.used += partsOf(c.Booked, max(c.UsableMiB, 1)).larger()
		for tenure, mib := range c.holders.byTenureMiB {
			n.held[tenure] += float64(mib) / float64(max(c.UsableMiB, 1))
		}
		if c.UsableMiB > 0 && n.free[i].MemoryMiB == c.UsableMiB {
			n.emptyCards++
		}
		n.uniform = n.uniform && c.holders.memoryOnlyMiB == 0
		n.measured = n.measured && len(c.Distances) == len(cards)
		n.uniform = n.uniform && kindOf(c) == kindOf(&cards[0]) && c.Withheld == cards[0].Withheld && c.ForeignMiB == cards[0].ForeignMiB
		writeStrings(&h, c.Model, c.Withheld)
		maphash.WriteComparable(&h, [...]int64{c.UsableMiB, c.ForeignMiB, c.KeptMiB, c.Booked.MemoryMiB, c.Booked.ComputeMilli})
		maphash.WriteComparable(&h, c.WholeOnly)
		maphash.WriteComparable(&h, c.holders)
		for _, distance := range c.Distances {
			maphash.WriteComparable(&h, distance)
		}
	}
	n.state = h.Sum64()
	return n
}

// Cards returns the node's cards, which the caller must not change.
func (n *Node) Cards() []Card { return n.cards }

// representative returns a card that could take the same shares as card i if both
// were empty. Scoring is bound by CPU cache misses, so where all of a node's
// cards are alike it reads only the first.
func (n *Node) representative(i int) *Card {
	if n.uniform {
		i = 0
	}
	return &n.cards[i]
}

// Hosts reports whether the node has the CPU and memory that the demand asks
// for. A Placer weighs both but refuses for neither: in a cluster that is the
// scheduler's decision, and its view is the fresher one.
func (n *Node) Hosts(d *Demand) bool {
	return d.host.CPUMilli <= n.host.CPUMilli && d.host.MemoryMiB <= n.host.MemoryMiB
}

// MayFit is a quick test that is false for most nodes that are too full, and never for one that fits.
func (n *Node) MayFit(d *Demand) bool { return within(d.least, n.most) }

// With returns the node as it is once a placement on it is booked.
func (n *Node) With(p Placement) *Node { return n.shifted(p, 1) }

// Without returns the node as it is once a booked placement has left.
func (n *Node) Without(p Placement) *Node { return n.shifted(p, -1) }

func (n *Node) shifted(p Placement, sign int64) *Node {
	cards := slices.Clone(n.cards)
	for i, use := range p.Booked {
		cards[i].Book(share.Use{MemoryMiB: sign * use.MemoryMiB, ComputeMilli: sign * use.ComputeMilli}, p.tenure)
	}
	return NewNode(cards, n.host.Minus(Host{CPUMilli: sign * p.host.CPUMilli, MemoryMiB: sign * p.host.MemoryMiB}))
}

// hashSeed keys the hashes by which evaluations are cached. No decision depends on its value.
var hashSeed = maphash.MakeSeed()

func newHash() maphash.Hash {
	var h maphash.Hash
	h.SetSeed(hashSeed)
	return h
}

func writeStrings(h *maphash.Hash, list ...string) {
	maphash.WriteComparable(h, len(list))
	for _, s := range list {
		maphash.WriteComparable(h, s)
	}
}
