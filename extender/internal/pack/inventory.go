package pack

import (
	"cmp"
	"iter"
	"maps"
	"slices"
	"strconv"

	"github.com/gpuslice/gpuslice/api/share"
)

// levels is the number of steps in which the free part of a card is counted and priced.
const levels = 100

// maxKinds bounds the kinds of card that are priced, and with it the time of a
// refresh. The rarest kinds beyond it are filled by best fit.
const maxKinds = 16

// resource is one of the two things that a share takes of a card.
type resource int

const (
	memory resource = iota
	compute
	resources
)

// parts holds a number for each resource, in cards.
type parts [resources]float64

func (p parts) smaller() float64 { return lesser(p[memory], p[compute]) }
func (p parts) larger() float64  { return max(p[memory], p[compute]) }

// room returns the part of a card that is of use to any share: the smaller of its free memory and its free compute.
func room(card *Card, free share.Use) float64 { return partsOf(free, card.UsableMiB).smaller() }

func partsOf(use share.Use, usableMiB int64) parts {
	if use.MemoryMiB <= 0 {
		// Every share needs memory, so compute without it is of no use.
		return parts{}
	}
	return parts{float64(use.MemoryMiB) / float64(usableMiB), float64(use.ComputeMilli) / share.WholeCompute}
}

// level rounds a part of a card down, but forgives a fraction that was itself rounded down to whole MiB.
func level(part float64) int { return min(int(part*levels+0.05), levels) }

// kindName tells kinds of card apart: cards of one kind can take the same shares.
type kindName struct {
	model     string
	usableMiB int64
	wholeOnly bool
}

func kindOf(card *Card) kindName {
	return kindName{model: card.Model, usableMiB: card.UsableMiB, wholeOnly: card.WholeOnly}
}

// kind is the cluster's cards of one kind.
type kind struct {
	kindName
	cards int
	// room is the sum of the cards' room.
	room float64
	// open counts the cards by the level of each resource that is free.
	open [resources][levels + 1]float64
}

// inventory is what a cluster has free.
type inventory struct {
	// kinds is sorted by name, so that its order holds from one inventory to the next.
	kinds []*kind
	cards int
	room  float64
	// nodesInUse counts the nodes that hold a share.
	nodesInUse int
	// free is the free memory, in cards of the mean size, and the free compute.
	free        parts
	meanCardMiB int64
}

func newInventory(nodes iter.Seq[*Node]) inventory {
	var c inventory
	var usableMiB, freeMiB int64
	byName, k := map[kindName]*kind{}, (*kind)(nil)
	for n := range nodes {
		if n.used > 0 {
			c.nodesInUse++
		}
		for i := range n.cards {
			card := &n.cards[i]
			if card.Withheld != "" || card.UsableMiB <= 0 {
				continue
			}
			if name := kindOf(card); k == nil || k.kindName != name {
				if k = byName[name]; k == nil {
					k = &kind{kindName: name}
					byName[name] = k
				}
			}
			free := partsOf(n.free[i], card.UsableMiB)
			k.cards++
			k.room += free.smaller()
			k.open[memory][level(free[memory])]++
			k.open[compute][level(free[compute])]++
			c.free[compute] += free[compute]
			usableMiB, freeMiB = usableMiB+card.UsableMiB, freeMiB+n.free[i].MemoryMiB
		}
	}
	c.kinds = slices.SortedFunc(maps.Values(byName), func(a, b *kind) int {
		byWholeOnly := cmp.Compare(strconv.FormatBool(a.wholeOnly), strconv.FormatBool(b.wholeOnly))
		return cmp.Or(cmp.Compare(a.model, b.model), cmp.Compare(a.usableMiB, b.usableMiB), byWholeOnly)
	})
	for _, k := range c.kinds {
		c.cards, c.room = c.cards+k.cards, c.room+k.room
	}
	if len(c.kinds) > maxKinds {
		slices.SortStableFunc(c.kinds, func(a, b *kind) int { return b.cards - a.cards })
		c.kinds = c.kinds[:maxKinds]
	}
	c.meanCardMiB = max(usableMiB/int64(max(c.cards, 1)), 1)
	c.free[memory] = float64(freeMiB) / float64(c.meanCardMiB)
	return c
}

// pressure returns demand over supply, for pods that will ask for this part of
// the free room and have this much of it open to them. The supply is padded, so
// that the last place for a rare pod has a high but finite price.
func (c *inventory) pressure(part, supply float64) float64 {
	const padding = 0.02
	if c.room == 0 {
		return 0
	}
	return part * c.room / (supply + padding*c.room)
}

// find returns the index of a card's kind, or -1.
func (c *inventory) find(card *Card) int {
	for i, k := range c.kinds {
		if k.usableMiB == card.UsableMiB && k.wholeOnly == card.WholeOnly && k.model == card.Model {
			return i
		}
	}
	return -1
}
