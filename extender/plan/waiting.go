package plan

import (
	"slices"

	"k8s.io/apimachinery/pkg/types"

	"github.com/gpuslice/gpuslice/extender/internal/disruption"
	"github.com/gpuslice/gpuslice/extender/internal/ledger"
	"github.com/gpuslice/gpuslice/extender/internal/placement"
)

// maxSearches bounds the sorts of waiting pod for which moves are searched, and so the time that Waiting takes.
const maxSearches = 20

// Outlook says what would start a waiting pod.
type Outlook string

const (
	// HasRoom needs no move. It is about to start, or waits for something other than cards.
	HasRoom Outlook = "HasRoom"
	// AfterMoves would start once some pods had moved.
	AfterMoves Outlook = "AfterMoves"
	// OverQuota would wait whatever room there was.
	OverQuota Outlook = "OverQuota"
	// NoRoom is a pod for which no few moves make room.
	NoRoom Outlook = "NoRoom"
	// NotSearched is too far back in a queue of many sorts of pod. Start answers for it.
	NotSearched Outlook = "NotSearched"
)

// Start is what would start one waiting pod, if no other waited.
type Start struct {
	Namespace string  `json:"namespace"`
	Pod       string  `json:"pod"`
	Outlook   Outlook `json:"outlook"`
	// Node is where it would run.
	Node  string `json:"node,omitempty"`
	Moves []Move `json:"moves,omitempty"`
}

// Waiting returns a Start for each share pod that has no node, in the order of the queue.
func (p *Planner) Waiting() []Start {
	pods := slices.DeleteFunc(slices.Clone(p.pods), func(pod *ledger.Pod) bool { return !waits(pod) })
	slices.SortFunc(pods, (*ledger.Pod).Compare)
	starts, known := []Start{}, map[likeness]Start{}
	for _, pod := range pods {
		like := likenessOf(p.trial, pod)
		start, found := known[like]
		if !found && len(known) < maxSearches {
			start = p.start(pod)
			known[like] = start
		} else if !found {
			start.Outlook = NotSearched
		}
		start.Namespace, start.Pod = pod.Namespace, pod.Name
		starts = append(starts, start)
	}
	return starts
}

// Start answers for one pod. It returns false if that is not a share pod that waits.
func (p *Planner) Start(uid types.UID) (Start, bool) {
	i := slices.IndexFunc(p.pods, func(pod *ledger.Pod) bool { return pod.UID == uid && waits(pod) })
	if i < 0 {
		return Start{}, false
	}
	return p.start(p.pods[i]), true
}

func waits(pod *ledger.Pod) bool { return pod.WantsCards() && !pod.Terminating && !pod.Ended }

func (p *Planner) start(pod *ledger.Pod) Start {
	t, start := p.trial, Start{Namespace: pod.Namespace, Pod: pod.Name, Outlook: NoRoom}
	options, _ := t.For(pod).Charges()
	account := t.Account(pod)
	_, excess := account.Choose(options, false)
	pod = pod.AsBorrower(excess != nil && pod.MayBorrow)
	if _, excess := account.Choose(options, pod.Borrowing); excess != nil {
		start.Outlook = OverQuota
		return start
	}
	if room := t.Best(pod, placement.Anywhere); room != nil {
		start.Outlook, start.Node = HasRoom, room.Node
		return start
	}
	// Moves that the extender may make by itself come before those that somebody must allow.
	movable := func(other *ledger.Pod) bool { return other.Movable }
	replaceable := func(other *ledger.Pod) bool { return other.Controller != "" && needsNode(other) }
	for _, may := range []func(*ledger.Pod) bool{movable, replaceable} {
		plan, found := disruption.Moves(t, pod, may)
		if !found {
			continue
		}
		start.Outlook = AfterMoves
		for _, victim := range plan.Victims {
			start.Node = victim.Node
			start.Moves = append(start.Moves, newMove(t, victim.Pod, victim.Home))
		}
		break
	}
	return start
}
