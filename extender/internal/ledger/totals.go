package ledger

import "github.com/gpuslice/gpuslice/api/share"

// Totals sums the ledger up.
type Totals struct {
	// Models is by product name.
	Models map[string]ModelTotals
	// Waiting counts the share pods that were tried and found no place.
	Waiting int
	// Holds and Reservations count the pods that have one.
	Holds, Reservations int
}

// ModelTotals sums the cards of one model up.
type ModelTotals struct {
	Cards int
	// Overbooked counts the cards whose bound pods hold more than there is.
	Overbooked int
	UsableMiB  int64
	// Booked is what bound pods hold.
	Booked share.Use
}

// Totals returns the sums of the moment.
func (l *Ledger) Totals() Totals {
	l.mu.Lock()
	defer l.mu.Unlock()
	totals := Totals{Models: map[string]ModelTotals{}, Waiting: len(l.waiters)}
	for _, c := range l.claims {
		if c.reserved {
			totals.Reservations++
		} else {
			totals.Holds++
		}
	}
	for _, n := range l.nodes {
		if n.inventory == nil {
			continue
		}
		view := n.current()
		if len(n.claims) > 0 {
			view = (&node{inventory: n.inventory, pods: n.pods}).current()
		}
		for _, card := range view.Cards() {
			model := totals.Models[card.Model]
			model.Cards++
			model.UsableMiB += card.UsableMiB
			model.Booked = model.Booked.Plus(card.Booked)
			if card.Booked.MemoryMiB > card.UsableMiB || card.Booked.ComputeMilli > share.WholeCompute {
				model.Overbooked++
			}
			totals.Models[card.Model] = model
		}
	}
	return totals
}
