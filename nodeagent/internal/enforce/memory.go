// Package enforce decides what to do about a card's samples: which processes
// to kill, and how long to pause whom. It does no I/O.
package enforce

import (
	"cmp"
	"slices"
)

// Holder is a process's memory on one card.
type Holder struct {
	PID   int
	Bytes uint64
}

// Victims returns the processes that must go for a container to fit its limit
// on a card, largest first. Of two equals the one with the higher pid, which
// is likely the younger, goes first.
func Victims(holders []Holder, limit uint64) []Holder {
	var used uint64
	for _, h := range holders {
		used += h.Bytes
	}
	if used <= limit {
		return nil
	}
	victims := slices.SortedFunc(slices.Values(holders), func(a, b Holder) int {
		return cmp.Or(cmp.Compare(b.Bytes, a.Bytes), cmp.Compare(b.PID, a.PID))
	})
	n := 0
	for ; used > limit; n++ {
		used -= victims[n].Bytes
	}
	return victims[:n]
}
