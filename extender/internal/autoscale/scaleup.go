package autoscale

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/gpuslice/gpuslice/extender/internal/ledger"
)

const (
	// maxFailures is the number of useless nodes after which no more is asked for a pod.
	maxFailures = 3
	// scaleUpDelay gives preemption, and room that is about to be noticed, the first turn.
	scaleUpDelay = 3 * time.Second
	// bootTime is how long a node that has no start-up taint may take to offer its cards.
	bootTime = 10 * time.Minute
	// expendableBelow is the priority under which Cluster Autoscaler, by default, buys no node for a pod.
	expendableBelow = -10
)

// ScaleUp decides for which waiting pods a node is asked.
type ScaleUp struct {
	MaxStandIns int
	// Backoff is how long no node is asked for a pod after its first failure. It doubles with each.
	Backoff time.Duration
}

// Writes is what scale-up needs written. Stand-ins that it does not list must be deleted before Started is
// acted on: one that outlived its pod's wait would find the new node taken, and buy another.
type Writes struct {
	// Verdicts holds one for each waiter, and for each bound pod that still has the condition.
	Verdicts []Verdict
	// Repel holds the bound pods that are to keep stand-ins off their nodes.
	Repel sets.Set[*ledger.Pod]
	// NoCards names the nodes to taint, since they have no such pod and no card on offer.
	NoCards sets.Set[string]
	// Started names the nodes that offer cards, and still have a taint which says otherwise.
	Started []string
}

// Plan takes the waiters that are within their quotas in the scheduler's order, and the pods that have a stand-in.
func (u ScaleUp) Plan(s *ledger.Snapshot, waiters []*ledger.Pod, standIns sets.Set[types.UID], now time.Time) Writes {
	p := scaleUp{ScaleUp: u, snapshot: s, now: now, assumed: sets.New[types.UID]()}
	p.Repel, p.NoCards = sets.New[*ledger.Pod](), sets.New[string]()
	for n := range s.Nodes {
		p.tidy(n)
	}
	if len(waiters) == 0 {
		return p.Writes
	}
	p.placers, p.initial = newPlacers(), roomsOf(s)
	p.rooms = slices.Clone(p.initial)
	// A stand-in may have a node on its way, so it does not make way for a newcomer.
	waiters = slices.Clone(waiters)
	slices.SortStableFunc(waiters, func(a, b *ledger.Pod) int { return trueFirst(standIns.Has(a.UID), standIns.Has(b.UID)) })
	for _, pod := range waiters {
		p.Verdicts = append(p.Verdicts, p.decide(pod))
	}
	return p.Writes
}

// scaleUp is one run of Plan. Each waiter takes its room from those after it.
type scaleUp struct {
	ScaleUp
	Writes
	placers
	snapshot *ledger.Snapshot
	now      time.Time
	assumed  sets.Set[types.UID]
	// rooms is initial with the waiters so far in it.
	initial, rooms []room
	standIns       int
}

// tidy plans what a node needs whether or not any pod waits.
func (p *scaleUp) tidy(n *ledger.NodeInfo) {
	if n.Node != nil && (n.Node.Scaling.Started != nil || n.Node.Scaling.NoCardsTaint) && offersCards(n) {
		p.Started = append(p.Started, n.Name)
	}
	for _, pod := range n.Pods {
		if pod.Scaling != nil && pod.Scaling.ScaleUp != nil {
			p.Verdicts = append(p.Verdicts, verdict(pod, "", ""))
		}
	}
	for _, a := range n.Assumed {
		p.assumed.Insert(a.Pod.UID)
	}
}

func (p *scaleUp) decide(waiter *ledger.Pod) Verdict {
	if v, withheld := p.backingOff(waiter); withheld {
		return v
	}
	none, pod := verdict(waiter, "", ""), *waiter
	if account := p.snapshot.Account(pod.Namespace); account != nil {
		pod.Demand = pod.Demand.Within(account.Limits())
	}
	matches := pod.Constraints.NodeMatcher()
	if pod.Constraints.NominatedNode != "" || p.assumed.Has(pod.UID) || p.takeRoom(&pod, matches) {
		return none
	}
	if !pod.Scaling.Refused || p.now.Sub(pod.Scaling.WaitingSince) < scaleUpDelay {
		return none
	}

	// On such a node an autoscaler believes that the pod, and so its stand-in, fits.
	admits := func(r *room) bool { return r.totals.Admit(&pod) && matches(r.Node) }
	for i := range p.initial {
		if r := &p.initial[i]; len(r.shares)+len(r.Assumed) == 0 && admits(r) {
			if fault := p.examineEmpty(&pod, *r); fault != "" {
				return p.failure(waiter, fault)
			}
		}
	}
	for i := range p.rooms {
		if r := &p.rooms[i]; admits(r) && !p.NoCards.Has(r.Name) {
			r.totals = r.totals.Minus(&pod)
			return p.standIn(waiter, admits)
		}
	}
	// The waiters before it have used up any such totals, so an autoscaler acts on the pod itself.
	return none
}

// takeRoom reports whether the pod is about to be placed on a node that exists. The ledger cannot
// tell that of a pod with needs that it does not track, which gets the benefit of the doubt only on a new node.
func (p *scaleUp) takeRoom(pod *ledger.Pod, matches func(*ledger.Node) bool) bool {
	for i := range p.rooms {
		r := &p.rooms[i]
		started := r.Node.Scaling.Started
		if !r.cards.MayFit(pod.Demand) || !r.totals.Admit(pod) || started == nil && pod.Constraints.Untracked {
			continue
		}
		if taken, refusal := p.place(pod, *r); !refusal.Refused() && matches(cmp.Or(started, r.Node)) {
			p.rooms[i] = taken
			return true
		}
	}
	return false
}

// examineEmpty looks at a node that has no share, and whose totals admit the pod. It says
// why an autoscaler must not buy another like it, or returns "".
func (p *scaleUp) examineEmpty(pod *ledger.Pod, r room) (fault string) {
	_, refusal := p.place(pod, r)
	switch created := r.Node.Scaling.Created; {
	case !refusal.Refused(), r.Unavailable() != "" && p.now.Sub(created) < bootTime:
		return ""
	case !offersCards(r.NodeInfo):
		if p.NoCards.Insert(r.Name); created.Before(pod.Constraints.Created) {
			return ""
		}
	case len(r.cards.Cards()) < pod.Scaling.Cards:
		// A stand-in asks for a node with enough cards.
		return ""
	}
	return fmt.Sprintf("node %s has no share and looks right to an autoscaler, but %s", r.Name, cmp.Or(r.Unavailable(), refusal.String()))
}

func (p *scaleUp) standIn(pod *ledger.Pod, admits func(*room) bool) Verdict {
	const split = "A node's totals have room for the pod but its cards do not, which an autoscaler cannot see. "
	switch {
	case pod.Priority < expendableBelow:
		return verdict(pod, ReasonExpendable, fmt.Sprintf(split+"No node is asked for a pod whose priority is below %d.", expendableBelow))
	case p.standIns == p.MaxStandIns:
		return verdict(pod, ReasonQueued, fmt.Sprintf(split+"It waits for one of the %d stand-in pods that autoscaling.maxStandIns allows.", p.MaxStandIns))
	}
	p.standIns++
	stays := func(q *ledger.Pod) bool { return !q.Terminating }
	repels := func(q *ledger.Pod) bool { return stays(q) && (q.Scaling.RepelsStandIns || p.Repel.Has(q)) }
	for i := range p.initial {
		r := &p.initial[i]
		if first := slices.IndexFunc(r.shares, stays); first >= 0 && !slices.ContainsFunc(r.shares, repels) && admits(r) {
			p.Repel.Insert(r.shares[first])
		}
	}
	return verdict(pod, ReasonStandIn, split+"The pod "+StandInName(pod.UID)+" in gpuslice's namespace asks for a new node in its place.")
}

const selectorAdvice = "Give the pod a nodeSelector for a pool whose cards can hold it."

func (p *scaleUp) failure(pod *ledger.Pod, fault string) Verdict {
	failures := pod.Scaling.Failures + 1
	v := verdict(pod, ReasonBackOff, fmt.Sprintf("No node is asked for until %s (try %d of %d): %s. %s",
		p.now.Add(p.backoff(failures)).UTC().Format(time.RFC3339), failures, maxFailures, fault, selectorAdvice))
	if failures >= maxFailures {
		v = verdict(pod, ReasonGaveUp, fmt.Sprintf("No node is asked for any more, after %d tries: %s. %s", maxFailures, fault, selectorAdvice))
	}
	v.Failures = failures
	return v
}

func (u ScaleUp) backoff(failures int) time.Duration { return u.Backoff << max(failures-1, 0) }

// backingOff returns the standing verdict on a pod for which no node is to be asked now.
func (p *scaleUp) backingOff(pod *ledger.Pod) (Verdict, bool) {
	told := cmp.Or(pod.Scaling.ScaleUp, &corev1.PodCondition{})
	if pod.Scaling.Failures >= maxFailures {
		return verdict(pod, ReasonGaveUp, cmp.Or(told.Message, "No node is asked for any more. "+selectorAdvice)), true
	}
	running := told.Reason == ReasonBackOff && p.now.Sub(told.LastTransitionTime.Time) < p.backoff(pod.Scaling.Failures)
	return verdict(pod, ReasonBackOff, told.Message), running
}

func trueFirst(a, b bool) int {
	switch {
	case a == b:
		return 0
	case a:
		return -1
	}
	return 1
}
