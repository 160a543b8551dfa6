package pack

import (
	"iter"
	"math"

	"github.com/gpuslice/gpuslice/api/share"
)

// The weights of the terms of a card's value. A value is counted in cards,
// so no weight depends on the size of a card or of a node.
const (
	scarcityWeight = 1.0
	evennessWeight = 0.3
	// tightnessWeight is small enough to decide only what the market leaves open.
	tightnessWeight = 0.01
)

// smallCluster is the number of cards at which best fit has half of its full weight.
const smallCluster = 40

// The weights of the cost of a running node, in cards. More saves few nodes, and leaves more gaps on a full cluster.
const (
	openingWeight   = 0.06
	fewNodesWeight  = 1.5
	emptinessWeight = 0.03
)

// These set how many pods are observed between two refreshes. Prices move as free
// room is used up, so a cluster with little room is refreshed more often. A refresh
// takes time in proportion to the cards, so a large cluster is refreshed less often.
const (
	minRefreshGap       = 32
	freeCardsPerRefresh = 20
	cardsPerRefresh     = 200
)

// packer is the Pack strategy. It gives every state of a node a value: how much
// of the pods still to come that node could take. A pod goes where it lowers
// that value least. "The pods to come" are a [forecast] from the recent ones.
//
// A node's value is the sum of its cards' ([packer.cardValue]) and of what
// belongs to the node as a whole ([nodeValuer.value]).
type packer struct {
	history      history
	refreshTimer refreshTimer
	eligibility  eligibility

	// The rest is as of the last refresh.
	inventory  inventory
	markets    [resources]market
	scarcity   [maxKinds]float64
	nodeValuer nodeValuer
}

func (p *packer) observe(d *Demand) {
	p.history.add(d)
	p.refreshTimer.seen++
}

func (p *packer) refresh(nodes iter.Seq[*Node]) bool {
	if !p.refreshTimer.due() {
		return false
	}
	p.inventory = newInventory(nodes)
	c := &p.inventory
	p.refreshTimer.wait(max(minRefreshGap, int(c.room)/freeCardsPerRefresh, c.cards/cardsPerRefresh))

	f := p.history.forecast(c, &p.eligibility)
	for r := range resources {
		p.markets[r].settle(r, c, f.shares)
	}
	p.scarcity = scarcity(c, &f)
	p.nodeValuer = newNodeValuer(c, &f, nodes)
	return true
}

// scarcity returns the premium on each kind of card: the pressure from the
// shares that can use it, less what that would be if they could use any card.
// It is zero while every share can go anywhere.
func scarcity(c *inventory, f *forecast) (premium [maxKinds]float64) {
	for _, e := range f.shares {
		var supply float64
		for i, k := range c.kinds {
			if e.kinds.has(i) {
				supply += k.room
			}
		}
		part := e.count * e.size.larger() / f.size
		extra := c.pressure(part, supply) - c.pressure(part, c.room)
		for i := range c.kinds {
			if e.kinds.has(i) {
				premium[i] += extra
			}
		}
	}
	return premium
}

// cardValue returns the value of what is free on a card of the given kind.
func (p *packer) cardValue(kind int, free parts) float64 {
	room := free.smaller()
	// Evenness: memory and compute are worth more together, so a card short of
	// one attracts the shares that need little of it. A plain fraction of a
	// card lowers this term by the same amount wherever it goes.
	value := evennessWeight * math.Sqrt(free[memory]*free[compute])
	// Tightness: one large gap is worth more than two small ones.
	value += tightnessWeight * room * room
	if kind < 0 {
		return value + room
	}
	// Price: what the expected shares would pay for a gap of just this size. A
	// gap that none of them fills is worth nothing, so using it is free, and
	// leaving one is costly.
	for r := range resources {
		value += p.markets[r].price[kind][level(free[r])] / float64(resources)
	}
	// Scarcity: a pod that can go anywhere keeps off the cards on which others
	// depend. The market sees that only once they are about to run out.
	return value + scarcityWeight*p.scarcity[kind]*room
}

func (p *packer) cardScore(card *Card, before, after share.Use) float64 {
	// The first pod that books no compute pays for the time that is left for it, so such pods gather.
	if card.holders.memoryOnlyMiB > 0 {
		before, after = sparing(before), sparing(after)
	} else if before.ComputeMilli == after.ComputeMilli {
		after = sparing(after)
	}
	kind, left := p.inventory.find(card), partsOf(after, card.UsableMiB)
	score := p.cardValue(kind, left) - p.cardValue(kind, partsOf(before, card.UsableMiB))
	// Best fit: the less memory is left, the better. This leads on a small cluster, where the
	// pod for which a gap is kept may be long in coming, and each card shows on the bill.
	size := float64(p.inventory.cards) / smallCluster
	return score - left[memory]/(1+size*size*size)
}

func (p *packer) nodeScore(n *Node, d *Demand, taken []share.Use) float64 {
	before := p.inventory.freeOn(n)
	after := before
	after.host = n.host.Minus(d.host)
	var score float64
	for i, use := range taken {
		if use.MemoryMiB == 0 {
			continue
		}
		card, free := n.representative(i), n.free[i]
		score += p.cardScore(card, free, minus(free, use))
		after.room = max(after.room-room(card, free)+room(card, minus(free, use)), 0)
		if free.MemoryMiB == card.UsableMiB {
			after.emptyCards--
		}
	}
	return score + p.nodeValuer.value(after) - p.nodeValuer.value(before) - p.runningCost(n, d) - mixingCost(n, d)
}

// runningCost is what a pod pays for keeping a node running that an autoscaler might otherwise remove.
func (p *packer) runningCost(n *Node, d *Demand) float64 {
	if len(n.cards) == 0 {
		return 0
	}
	// Emptiness: pods keep off a node that is nearly empty, so that it empties as its own leave.
	cost := emptinessWeight * (1 - n.used/float64(len(n.cards)))
	if n.used == 0 && len(d.requests) > 0 {
		// Opening: the fewer nodes are in use, the more another adds to the bill.
		cost += openingWeight + fewNodesWeight/float64(1+p.inventory.nodesInUse)
	}
	return cost
}
