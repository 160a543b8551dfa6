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
		s = &packer{}
	case Spread:
		s = spread{}
	case BestFit:
		s = &bestFit{}
	default:
		return nil, fmt.Errorf("unknown strategy %q: use %s, %s or %s", name, Pack, Spread, BestFit)
	}
	return &Placer{search: search{strategy: s}}, nil
}

// strategy ranks the places where a pod fits. A higher score is better.
type strategy interface {
	observe(d *Demand)
	// refresh reports whether scores have changed.
	refresh(nodes iter.Seq[*Node]) bool
	// cardScore ranks a card of a node by what is free on it before and after a container.
	cardScore(card *Card, before, after share.Use) float64
	// nodeScore ranks a node on which the demand takes this much of each card.
	nodeScore(n *Node, d *Demand, taken []share.Use) float64
}

// spread keeps neighbours away from each other.
type spread struct{}

func (spread) observe(*Demand)              {}
func (spread) refresh(iter.Seq[*Node]) bool { return false }

func (spread) cardScore(card *Card, before, _ share.Use) float64 { return room(card, before) }

// nodeScore ranks by the fullest of the pod's cards, and among equals by the
// emptiness of the whole node. A pod with no share goes where the most CPU is free.
func (spread) nodeScore(n *Node, d *Demand, taken []share.Use) float64 {
	if len(d.requests) == 0 {
		return float64(n.host.CPUMilli)
	}
	fullest := 1.0
	for i, use := range taken {
		if use.MemoryMiB > 0 {
			fullest = min(fullest, room(&n.cards[i], n.free[i]))
		}
	}
	return float64(level(fullest)) + n.room/float64(len(n.cards))
}

// bestFit takes the node with the least left, counting its cards and its CPU
// alike, and then the card with the least left.
type bestFit struct {
	refreshTimer refreshTimer
	// mostCards and mostCPUMilli are the most that any node has had free. They
	// bring the two to one scale.
	mostCards, mostCPUMilli float64
}

func (b *bestFit) observe(*Demand) { b.refreshTimer.seen++ }

func (b *bestFit) refresh(nodes iter.Seq[*Node]) bool {
	if !b.refreshTimer.due() {
		return false
	}
	b.refreshTimer.wait(maxRefreshGap)
	for n := range nodes {
		b.mostCards, b.mostCPUMilli = max(b.mostCards, float64(len(n.cards))), max(b.mostCPUMilli, float64(n.host.CPUMilli))
	}
	return true
}

func (*bestFit) cardScore(card *Card, _, after share.Use) float64 { return -room(card, after) }

func (b *bestFit) nodeScore(n *Node, d *Demand, taken []share.Use) float64 {
	var cards float64
	for i, free := range n.free {
		cards += room(&n.cards[i], minus(free, taken[i]))
	}
	return -cards/max(b.mostCards, 1) - float64(n.host.Minus(d.host).CPUMilli)/max(b.mostCPUMilli, 1)
}

// maxRefreshGap is the most pods that arrive between two refreshes.
const maxRefreshGap = 512

// refreshTimer spaces a strategy's refreshes by the pods that it has seen.
type refreshTimer struct{ seen, next int }

func (s *refreshTimer) due() bool { return s.seen >= s.next }

// wait puts the next refresh this many pods away, or sooner while few have been seen.
func (s *refreshTimer) wait(pods int) { s.next = s.seen + max(min(pods, s.seen/2, maxRefreshGap), 1) }
