package pack

import (
	"math"
	"slices"
)

const (
	// temperature, in cards, softens the market: fillings of a card whose bids
	// are within about this much of the best still get a part of the cards.
	// Prices then move smoothly, and allow for a forecast that is a little off.
	temperature = 0.01
	// rounds is the number of auctions in a refresh. Few are needed, as each
	// refresh starts from the bids of the last.
	rounds = 15
	// openingBid is a new buyer's bid, as a part of its size.
	openingBid = 0.9
	// damping keeps bids from overshooting.
	damping = 0.7
	// maxBid is the most that is paid for a card, in cards. It lets a large card
	// be worth several of the mean size, and keeps exp(bid/temperature) finite.
	maxBid = 3
)

// curve holds a number for each level of a card.
type curve [levels + 1]float64

// footprint is the levels that a share takes of each kind of card, and zero where it cannot go.
type footprint [maxKinds]uint8

// buyer is the expected shares that have one footprint.
type buyer struct {
	footprint footprint
	// wanted is how many are expected, and served how many get a place at the present bids.
	wanted, served float64
	// size is what one takes of a card of the mean size, and so the most that it bids.
	size float64
	// odds is the bid in the form in which it is used: see oddsOf.
	odds float64
}

// oddsOf turns a bid into a weight. Weights multiply where bids add, and the
// logarithm of their sum is a soft maximum of the bids.
func oddsOf(bid float64) float64 { return math.Exp(bid / temperature) }

// market prices the gaps in one resource of the cards.
//
// The expected shares bid for room, and each card sells its free part to the
// set of shares that bids most. A share that gets too few places raises its bid,
// and one that gets too many lowers it. Where that settles, a gap's price is
// what its best filling pays. These are the dual prices of the cutting-stock
// problem "fit as much as possible of the forecast into the free gaps", so a
// greedy choice by them follows the best plan for the whole forecast.
//
// For example, among many shares of 80% and few of 15%, the small ones always
// find a gap and bid nothing. A gap of 85% is then worth as much as an empty
// card, and one of 70% nothing, so a second 15% never joins the first.
type market struct {
	// odds holds the last bids, from which the next refresh starts.
	odds map[footprint]float64
	// price holds the price of each level, for each kind of card.
	price []curve
}

func (m *market) settle(r resource, c *inventory, shares []expectedShare) {
	buyers := m.buyers(r, c, shares)
	m.price = make([]curve, len(c.kinds))
	for range rounds {
		for i, k := range c.kinds {
			m.price[i] = auction(buyers, i, k.open[r])
		}
		for i := range buyers {
			buyers[i].rebid()
		}
	}
	for i := range m.price {
		for l, odds := range m.price[i] {
			m.price[i][l] = temperature * math.Log(odds)
		}
	}
	m.odds = make(map[footprint]float64, len(buyers))
	for _, b := range buyers {
		m.odds[b.footprint] = b.odds
	}
}

func (m *market) buyers(r resource, c *inventory, shares []expectedShare) []buyer {
	var buyers []buyer
	index := map[footprint]int{}
	for _, e := range shares {
		if e.size[r] == 0 {
			continue
		}
		var f footprint
		for i, k := range c.kinds {
			if e.kinds.has(i) {
				f[i] = uint8(max(level(partsOf(e.On(k.usableMiB), k.usableMiB)[r]), 1))
			}
		}
		at, found := index[f]
		if !found {
			b := buyer{footprint: f, size: min(e.size[r], maxBid), odds: m.odds[f]}
			if b.odds == 0 {
				b.odds = oddsOf(openingBid * b.size)
			}
			at = len(buyers)
			index[f], buyers = at, append(buyers, b)
		}
		buyers[at].wanted += e.count
	}
	return buyers
}

// rebid moves a bid towards where as many are served as are wanted. Small
// shares move by less, since a card holds many and so feels the move many times.
func (b *buyer) rebid() {
	const largestStep, leastOdds = 100, 1e-3
	shortage := float64(largestStep)
	if b.wanted < largestStep*b.served {
		shortage = max(b.wanted/b.served, 1.0/largestStep)
	}
	step := math.Pow(shortage, damping*float64(slices.Max(b.footprint[:]))/levels)
	b.odds, b.served = max(min(b.odds*step, oddsOf(b.size)), leastOdds), 0
}

// auction sells the open cards of one kind, and adds to what each buyer is
// served. It returns, for each level, the odds of all ways to fill it.
func auction(buyers []buyer, kind int, open curve) (fillings curve) {
	var odds, sold curve
	for i := range buyers {
		odds[buyers[i].footprint[kind]] += buyers[i].odds
	}
	sizes := make([]int, 0, levels)
	for size := 1; size <= levels; size++ {
		if odds[size] > 0 {
			sizes = append(sizes, size)
			odds[size] = min(odds[size], oddsOf(maxBid*float64(size)/levels))
		}
	}
	// A knapsack, upwards: a gap stays empty, or takes one share and leaves a smaller gap.
	for free := range fillings {
		sum := 1.0
		for _, size := range sizes {
			if size > free {
				break
			}
			sum += odds[size] * fillings[free-size]
		}
		fillings[free] = sum
	}
	// Then downwards: the cards at each level split among those choices by their odds.
	for free := levels; free > 0; free-- {
		cards := open[free] / fillings[free]
		for _, size := range sizes {
			if size > free {
				break
			}
			perOdds := cards * fillings[free-size]
			sold[size] += perOdds
			open[free-size] += perOdds * odds[size]
		}
	}
	for i := range buyers {
		buyers[i].served += sold[buyers[i].footprint[kind]] * buyers[i].odds
	}
	return fillings
}
