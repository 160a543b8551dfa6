package report

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/extender/capacity"
)

// Room says how near one container comes to fitting. It looks at cards alone:
// taints, affinity and the node's CPU are in the scheduler's own message.
type Room struct {
	Container string `json:"container"`
	// Best is absent if no node offers enough cards that the container may use.
	Best *Candidate `json:"best,omitempty"`
	// Reason says why there is no Best, if cards of an accepted model are on offer.
	Reason string `json:"reason,omitempty"`
}

// Candidate is the card that decides whether a container fits on a node: for a
// container of n cards, the node's nth roomiest.
type Candidate struct {
	Node      string    `json:"node"`
	Index     int32     `json:"index"`
	Model     string    `json:"model"`
	Free      share.Use `json:"free"`
	Shortfall share.Use `json:"shortfall"`
	// lack is the larger part of the shortfall, as a part of the card.
	lack float64
}

func room(nodes [][]capacity.Card, limits *share.Limits, container share.ContainerLimits) Room {
	r := Room{Container: container.Name}
	for _, cards := range nodes {
		eligible, reason := capacity.Eligible(cards, *limits, container)
		r.Reason = cmp.Or(r.Reason, reason)
		if len(eligible) < container.Cards {
			continue
		}
		candidates := make([]Candidate, len(eligible))
		for i, card := range eligible {
			candidates[i] = candidate(card, container.Share)
		}
		slices.SortFunc(candidates, nearer)
		if deciding := candidates[container.Cards-1]; r.Best == nil || nearer(deciding, *r.Best) < 0 {
			r.Best = &deciding
		}
	}
	if r.Best != nil {
		r.Reason = ""
	}
	return r
}

func candidate(card capacity.Card, s share.Share) Candidate {
	need, free := s.On(card.UsableMemoryMiB), card.Free
	short := share.Use{MemoryMiB: max(0, need.MemoryMiB-free.MemoryMiB), ComputeMilli: max(0, need.ComputeMilli-free.ComputeMilli)}
	return Candidate{
		Node: card.Node, Index: card.Index, Model: card.Model, Free: free, Shortfall: short,
		lack: max(float64(short.MemoryMiB)/float64(max(card.UsableMemoryMiB, 1)), float64(short.ComputeMilli)/share.WholeCompute),
	}
}

func nearer(a, b Candidate) int {
	return cmp.Or(cmp.Compare(a.lack, b.lack), cmp.Compare(b.Free.MemoryMiB, a.Free.MemoryMiB), cmp.Compare(a.Node, b.Node), cmp.Compare(a.Index, b.Index))
}

func (r Room) lines() []string {
	if r.Best == nil {
		return []string{r.Container + ": " + cmp.Or(r.Reason, "no node offers enough cards of a model that the pod accepts") + "; see `kubectl gpuslice top cards`"}
	}
	verdict := "  that is short by " + amount(r.Best.Shortfall)
	if r.Best.Shortfall == (share.Use{}) {
		verdict = "  that is enough by itself, so the cause is the one on the first line"
	}
	return []string{
		fmt.Sprintf("%s: the largest free share is %s, on card %d (%s) of node %s", r.Container, amount(r.Best.Free), r.Best.Index, r.Best.Model, r.Best.Node),
		verdict,
	}
}
