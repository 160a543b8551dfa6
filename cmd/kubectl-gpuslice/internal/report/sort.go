package report

import (
	"cmp"
	"maps"
	"slices"
)

var sortKeys = map[string]func(figures) int64{
	"memory":  func(f figures) int64 { return f.memoryMiB },
	"compute": func(f figures) int64 { return f.computePercent },
	"booked":  func(f figures) int64 { return f.bookedMiB },
	"peak":    func(f figures) int64 { return f.peakMiB },
	"idle":    func(f figures) int64 { return f.idle },
}

// SortKeys lists what Sort takes.
func SortKeys() []string { return slices.Sorted(maps.Keys(sortKeys)) }

// Sort orders each table by one of SortKeys: the largest first, and the unknown last. Any other key changes nothing.
func (t Top) Sort(key string) {
	if of := sortKeys[key]; of != nil {
		sortRows(t.Cards, of)
		sortRows(t.Shares, of)
		sortRows(t.Namespaces, of)
	}
}

func sortRows[R interface{ figures() figures }](rows []R, of func(figures) int64) {
	slices.SortStableFunc(rows, func(a, b R) int { return cmp.Compare(of(b.figures()), of(a.figures())) })
}

// A card has no peak and no idle time.
func (c CardRow) figures() figures {
	f := figures{bookedMiB: c.Booked.MemoryMiB, memoryMiB: unknown, computePercent: unknown}
	if c.Used != nil {
		f.memoryMiB, f.computePercent = c.Used.MemoryMiB, c.Used.ComputePercent
	}
	return f
}
