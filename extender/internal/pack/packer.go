package pack

import (
	"iter"
	"math"

	"github.com/gpuslice/gpuslice/api/share"
)

// The weights of the terms of a card's worth. Like all worth they are in cards,
// so none depends on the size of a card or of a node.
const (
	scarcityWeight = 1.0
	evennessWeight = 0.3
	// tightnessWeight is small enough to decide only what the market leaves open.
	tightnessWeight = 0.01
)

// The pods between two surveys. Prices move as the free room is used up, so
// the gap is a part of that room. It is no less than a part of all cards, since
// a survey takes time in proportion to them.
const (
	minSurveyGap       = 32
	freeCardsPerSurvey = 20
	cardsPerSurvey     = 200
)

// packer is the Pack strategy. It gives every state of a node a worth: how much
// of the pods still to come that node could take. A pod goes where it destroys
// the least worth. "The pods to come" are a [forecast] from the recent ones.
//
// A node's worth is the sum of its cards' ([packer.cardWorth]) and of what
// belongs to the node as a whole ([appraiser.worth]).
type packer struct {
	history  history
	schedule schedule
	screen   screen

	// The rest is as of the last survey.
	census    census
	markets   [resources]market
	scarcity  [maxKinds]float64
	appraiser appraiser
}

func (p *packer) observe(d *Demand) {
	p.history.add(d)
	p.schedule.seen++
}

func (p *packer) survey(nodes iter.Seq[*Node]) bool {
	if !p.schedule.due() {
		return false
	}
	p.census = takeCensus(nodes)
	c := &p.census
	p.schedule.wait(max(minSurveyGap, int(c.room)/freeCardsPerSurvey, c.cards/cardsPerSurvey))

	f := p.history.forecast(c, &p.screen)
	for r := range resources {
		p.markets[r].settle(r, c, f.shares)
	}
	p.scarcity = scarcity(c, &f)
	p.appraiser = newAppraiser(c, &f, nodes)
	return true
}

// scarcity returns the premium on each kind of card: the pressure from the
// shares that can use it, less what that would be if they could use any card.
// It is zero while every share can go anywhere.
func scarcity(c *census, f *forecast) (premium [maxKinds]float64) {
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

// cardWorth returns the worth of what is free on a card of the given kind.
func (p *packer) cardWorth(kind int, free parts) float64 {
	room := free.smaller()
	// Evenness: memory and compute are worth more together, so a card short of
	// one attracts the shares that need little of it. A plain fraction of a
	// card lowers this term by the same amount wherever it goes.
	worth := evennessWeight * math.Sqrt(free[memory]*free[compute])
	// Tightness: one large gap is worth more than two small ones, which is best fit.
	worth += tightnessWeight * room * room
	if kind < 0 {
		return worth + room
	}
	// Price: what the expected shares would pay for a gap of just this size. A
	// gap that none of them fills is worth nothing, so using it is free, and
	// leaving one is dear.
	for r := range resources {
		worth += p.markets[r].price[kind][level(free[r])] / float64(resources)
	}
	// Scarcity: a pod that can go anywhere keeps off the cards on which others
	// depend. The market sees that only once they are about to run out.
	return worth + scarcityWeight*p.scarcity[kind]*room
}

func (p *packer) cardMerit(card *Card, before, after share.Use) float64 {
	kind := p.census.find(card)
	return p.cardWorth(kind, partsOf(after, card.UsableMiB)) - p.cardWorth(kind, partsOf(before, card.UsableMiB))
}

func (p *packer) nodeMerit(n *Node, d *Demand, taken []share.Use) float64 {
	before := p.census.vacancyOf(n)
	after := before
	after.host = n.host.Minus(d.host)
	var merit float64
	for i, use := range taken {
		if use.MemoryMiB == 0 {
			continue
		}
		card, free := n.like(i), n.free[i]
		merit += p.cardMerit(card, free, minus(free, use))
		after.room = max(after.room-room(card, free)+room(card, minus(free, use)), 0)
		if free.MemoryMiB == card.UsableMiB {
			after.emptyCards--
		}
	}
	return merit + p.appraiser.worth(after) - p.appraiser.worth(before)
}
