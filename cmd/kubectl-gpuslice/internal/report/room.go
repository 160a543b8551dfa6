package report

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/cmd/kubectl-gpuslice/internal/survey"
)

// Room says how near one container comes to fitting. It looks at cards alone:
// taints, affinity and the node's CPU are in the scheduler's own message.
type Room struct {
	Container string `json:"container"`
	// Best is absent if no node offers enough cards of an accepted model.
	Best *Candidate `json:"best,omitempty"`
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

func room(cards []survey.Card, limits *share.Limits) []Room {
	var rooms []Room
	for _, container := range limits.Containers {
		byNode := map[string][]Candidate{}
		for _, card := range cards {
			if card.Withheld == "" && limits.AcceptsModel(card.Model) {
				byNode[card.Node] = append(byNode[card.Node], candidate(card, container.Share))
			}
		}
		r := Room{Container: container.Name}
		for _, candidates := range byNode {
			if len(candidates) < container.Cards {
				continue
			}
			slices.SortFunc(candidates, nearer)
			if deciding := candidates[container.Cards-1]; r.Best == nil || nearer(deciding, *r.Best) < 0 {
				r.Best = &deciding
			}
		}
		rooms = append(rooms, r)
	}
	return rooms
}

func candidate(card survey.Card, s share.Share) Candidate {
	need, free := s.On(card.UsableMemoryMiB), card.Free()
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
		return []string{r.Container + ": no node offers enough cards of a model that the pod accepts; see `kubectl gpuslice top cards`"}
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
