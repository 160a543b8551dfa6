package autoscale

import (
	"cmp"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/gpuslice/gpuslice/extender/internal/ledger"
	"github.com/gpuslice/gpuslice/extender/internal/pack"
)

// maxCandidates bounds the nodes whose removal is tried in one round.
const maxCandidates = 200

// removableNodes returns nodes with shares that can all go at once: their shares fit on the nodes that
// stay, beside the waiters and the shares of nodes that are being drained. Nodes that were passed over come last.
func removableNodes(s *ledger.Snapshot, waiters []*ledger.Pod, passedOver map[string]time.Time) sets.Set[string] {
	// A node with no share may be removed at any time, so none is counted on.
	rooms := slices.DeleteFunc(roomsOf(s), func(r room) bool { return len(r.shares) == 0 })
	slices.SortStableFunc(rooms, func(a, b room) int { return cmp.Compare(size(b.shares...), size(a.shares...)) })
	d := drain{placers: newPlacers(), gone: sets.New[string](), outcomes: [2][]room{rooms, slices.Clone(rooms)}}

	var candidates []room
	for _, r := range slices.Backward(rooms) {
		if r.Node.Scaling.Draining {
			d.gone.Insert(r.Name)
		} else if !r.Node.Scaling.Pinned && !slices.ContainsFunc(r.shares, func(pod *ledger.Pod) bool { return pastQuota(s, pod) }) {
			candidates = append(candidates, r)
		}
	}
	for _, outcome := range d.outcomes {
		for _, pod := range waiters {
			d.move(pod, outcome)
		}
		for _, r := range rooms {
			for _, pod := range r.shares {
				if d.gone.Has(r.Name) {
					d.move(pod.Scaling.Replacement, outcome)
				}
			}
		}
	}

	// Cluster Autoscaler removes a node only after it was unneeded for minutes on end, so one that may go keeps its turn.
	slices.SortStableFunc(candidates, func(a, b room) int {
		return cmp.Or(passedOver[a.Name].Compare(passedOver[b.Name]), trueFirst(!a.Node.Scaling.Annotated, !b.Node.Scaling.Annotated))
	})
	removable := sets.New[string]()
	for _, r := range candidates[:min(len(candidates), maxCandidates)] {
		if d.remove(r) {
			removable.Insert(r.Name)
		}
	}
	return removable
}

// pastQuota reports whether a pod's namespace holds more than a quota now allows, so that its replacement might have to wait.
func pastQuota(s *ledger.Snapshot, pod *ledger.Pod) bool {
	account := s.Account(pod.Namespace)
	return account != nil && slices.ContainsFunc(account.Limits(), func(limit pack.Limit) bool { return limit.Left() < 0 })
}

// size orders bound pods and nodes by the card memory that they hold.
func size(pods ...*ledger.Pod) (mib int64) {
	for _, pod := range pods {
		for _, grant := range pod.Booked {
			mib += grant.MemoryMiB
		}
	}
	return mib
}

// drain simulates the removal of nodes, one after another.
type drain struct {
	placers
	gone sets.Set[string]
	// Evicted pods come back in any order. outcomes holds the nodes, the fullest
	// first, if each node's smallest shares come back first, and if its largest do.
	outcomes [2][]room
	// trials is scratch space for the next outcomes.
	trials [2][]room
}

// remove moves a node's shares to other nodes. If one finds no card, it changes nothing and returns false.
func (d *drain) remove(node room) bool {
	shares := slices.SortedStableFunc(slices.Values(node.shares), func(a, b *ledger.Pod) int { return cmp.Compare(size(a), size(b)) })
	d.gone.Insert(node.Name)
	for i, before := range d.outcomes {
		d.trials[i] = append(d.trials[i][:0], before...)
		needed := slices.ContainsFunc(before, func(r room) bool { return r.Name == node.Name && len(r.planned)+len(r.Assumed) > 0 })
		if needed || slices.ContainsFunc(shares, func(pod *ledger.Pod) bool { return !d.move(pod.Scaling.Replacement, d.trials[i]) }) {
			d.gone.Delete(node.Name)
			return false
		}
		slices.Reverse(shares)
	}
	d.outcomes, d.trials = d.trials, d.outcomes
	return true
}

// move puts an unbound pod on the first node that stays and has room for it. A pod with needs that the ledger does not
// track may be kept off that one. The autoscaler checks those needs, and will have found the pod some node
// by its totals. So such a pod moves only if every node whose totals admit it also has the cards.
func (d *drain) move(pod *ledger.Pod, rooms []room) bool {
	matches, first := pod.Constraints.NodeMatcher(), -1
	var taken room
	for i := range rooms {
		r := &rooms[i]
		if !pod.Constraints.Untracked && !r.cards.MayFit(pod.Demand) || !r.totals.Admit(pod) || d.gone.Has(r.Name) || !matches(r.Node) {
			continue
		}
		after, refusal := d.place(pod, *r)
		switch {
		case refusal.Refused() && pod.Constraints.Untracked:
			return false
		case !refusal.Refused() && first < 0:
			first, taken = i, after
		}
		if first >= 0 && !pod.Constraints.Untracked {
			break
		}
	}
	if first >= 0 {
		rooms[first] = taken
	}
	return first >= 0
}
