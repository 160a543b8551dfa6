package pack

import (
	"fmt"
	"iter"

	"github.com/gpuslice/gpuslice/api/share"
)

// Strategy names a way to choose among the places where a pod fits.
type Strategy string

const (
	// Pack learns the workload, and keeps as much room as it can for the pods to come.
	Pack Strategy = "pack"
	// Spread gives each pod the emptiest card and node.
	Spread Strategy = "spread"
	// BestFit gives each pod the fullest node and card. It is the baseline.
	BestFit Strategy = "best-fit"
)

// NewPlacer returns a Placer that knows nothing yet of the workload.
func NewPlacer(name Strategy) (*Placer, error) {
	var s strategy
	switch name {
	case Pack:
		s = &bestFit{}
	case Spread:
		s = spread{}
	case BestFit:
		s = &bestFit{}
	default:
		return nil, fmt.Errorf("unknown strategy %q: use %s, %s or %s", name, Pack, Spread, BestFit)
	}
	return &Placer{search: search{strategy: s}}, nil
}

// strategy ranks the places where a pod fits. A higher merit is better.
type strategy interface {
	observe(d *Demand)
	// survey reports whether merits have changed.
	survey(nodes iter.Seq[*Node]) bool
	// cardMerit ranks a card of a node by what is free on it before and after a container.
	cardMerit(card *Card, before, after share.Use) float64
	// nodeMerit ranks a node on which the demand takes this much of each card.
	nodeMerit(n *Node, d *Demand, taken []share.Use) float64
}

// room returns the part of a card that is still of use: the smaller of its free memory and its free compute.
func room(card *Card, free share.Use) float64 {
	if free.MemoryMiB <= 0 {
		return 0
	}
	return min(float64(free.MemoryMiB)/float64(card.UsableMiB), float64(free.ComputeMilli)/share.WholeCompute)
}

// roomLeft returns the room on a node, in cards, once this much of each card is taken.
func roomLeft(n *Node, taken []share.Use) (cards float64) {
	for i, free := range n.free {
		cards += room(&n.cards[i], minus(free, taken[i]))
	}
	return cards
}

// spread keeps neighbours away from each other.
type spread struct{}

func (spread) observe(*Demand)             {}
func (spread) survey(iter.Seq[*Node]) bool { return false }

func (spread) cardMerit(card *Card, _, after share.Use) float64 { return room(card, after) }

func (spread) nodeMerit(n *Node, _ *Demand, taken []share.Use) float64 {
	return roomLeft(n, taken) / float64(max(len(n.cards), 1))
}

// bestFit takes the node with the least left, counting cards and CPU alike.
type bestFit struct{}

func (*bestFit) observe(*Demand)             {}
func (*bestFit) survey(iter.Seq[*Node]) bool { return false }

func (*bestFit) cardMerit(card *Card, _, after share.Use) float64 { return -room(card, after) }

func (*bestFit) nodeMerit(n *Node, _ *Demand, taken []share.Use) float64 { return -roomLeft(n, taken) }
