package autoscale

import (
	"fmt"
	"testing"
)

// BenchmarkRound has the worst case of both plans: every node's totals have room, and no card does.
func BenchmarkRound(b *testing.B) {
	var nodes []testNode
	for i := range 5000 {
		nodes = append(nodes, node(fmt.Sprint("n", i, "-"), card(60), card(60), card(60), card(60)))
	}
	s, waiters := ledgerOf(nodes...).Snapshot(), records(pods(200, part(60))...)
	b.Run("up", func(b *testing.B) {
		for b.Loop() {
			ScaleUp{MaxStandIns: 50}.Plan(s, waiters, nil, now)
		}
	})
	b.Run("down", func(b *testing.B) {
		for b.Loop() {
			removableNodes(s, waiters, nil)
		}
	})
}
