package queue

import (
	"time"

	"github.com/gpuslice/gpuslice/extender/internal/disruption"
	"github.com/gpuslice/gpuslice/extender/internal/ledger"
	"github.com/gpuslice/gpuslice/extender/internal/pack"
)

// State says what a waiting pod waits for.
type State string

const (
	// Arrived has yet to be looked at, or has another gate.
	Arrived State = "Arrived"
	// Queued waits for its turn. It keeps its gate, or if it has none, is hidden from autoscalers.
	Queued State = "Queued"
	// Admitted has its turn, and waits for the scheduler to try it.
	Admitted State = "Admitted"
	// Unschedulable was refused by the scheduler itself, which knows when to try it again.
	Unschedulable State = "Unschedulable"
	// Refused was refused by the extender. The scheduler does not see all that would make room for it.
	Refused State = "Refused"
	// Blocked had room and did not take it, so it waits for something that the ledger does not show. It claims nothing.
	Blocked State = "Blocked"
	// Woken has a place held, and is nominated to it.
	Woken State = "Woken"
	// Evicting has a place held, which its victims have yet to leave.
	Evicting State = "Evicting"
	// Cleared has a place held, which its victims have left.
	Cleared State = "Cleared"
	// Placed has a place held from filter to bind.
	Placed State = "Placed"
)

type event int

const (
	// deny and admit are admission's answers.
	deny event = iota
	admit
	// miss is a try by the scheduler that never reached the extender. refuse and place are filter's answers.
	miss
	refuse
	place
	// wake, evict and vacate are the queue's finding of room: free, with victims, and once those have gone.
	wake
	evict
	vacate
	// lapse ends a hold or a state that has had its time, and ignore notes room that a pod did not come for.
	lapse
	ignore
)

// transitions holds every change of state. Any other event leaves the state as it is.
var transitions = map[State]map[event]State{
	Arrived:       {deny: Queued, admit: Admitted, miss: Unschedulable, refuse: Refused, place: Placed, wake: Woken, evict: Evicting},
	Queued:        {admit: Admitted, wake: Woken, evict: Evicting},
	Admitted:      {deny: Queued, miss: Unschedulable, refuse: Refused, place: Placed, wake: Woken, evict: Evicting},
	Unschedulable: {deny: Queued, refuse: Refused, place: Placed, wake: Woken, evict: Evicting, ignore: Blocked},
	Refused:       {deny: Queued, place: Placed, wake: Woken, evict: Evicting},
	Blocked:       {lapse: Arrived},
	Woken:         {place: Placed, lapse: Refused, ignore: Blocked},
	Evicting:      {place: Placed, vacate: Cleared, lapse: Refused},
	Cleared:       {place: Placed, lapse: Refused, ignore: Blocked},
	Placed:        {refuse: Refused, lapse: Refused},
}

// holdTime outlasts the scheduler's longest backoff, which a woken pod may have to sit out.
const holdTime = 15 * time.Second

// timeouts holds how long a state lasts.
var timeouts = map[State]time.Duration{
	Placed: holdTime,
	Woken:  holdTime,
	// The scheduler can overlook a victim's end, until it retries every pod.
	Cleared: 90 * time.Second,
	// This is how long victims may take to start terminating.
	Evicting: 30 * time.Second,
	Blocked:  5 * time.Minute,
}

// holds reports whether a pod in this state has a place held.
func (s State) holds() bool { return s == Placed || s.nominates() }

// nominates reports whether the pod's status names that place, from which another extender can hold it again.
func (s State) nominates() bool { return s == Woken || s == Evicting || s == Cleared }

// entry is a pod that waits for its share, or for a larger one.
type entry struct {
	pod   *ledger.Pod
	state State
	since time.Time
	turn  turn
	// offer is what the scheduler said at its last try.
	offer offer
	// avoided holds nodes that the pod did not come to when it was woken, though they had room.
	avoided []string
	// roomSince is when the ledger first showed room for an Unschedulable pod, and wokenAt when the pod was last to be tried again.
	roomSince, wokenAt time.Time
	// obstacle is why the last search for victims gave none.
	obstacle string
	// gang holds the pods that must start with this one, itself among them. It is nil for a pod that starts alone.
	gang unit
	// arrivedAt is when a gang's pod last asked to be bound, and keptAt when the place that is kept for a pod was chosen.
	arrivedAt, keptAt time.Time
}

// unit is what starts as one: a pod, or those of a gang.
type unit []*entry

// turn is admission's answer.
type turn struct {
	way way
	// reason is that of ConditionQueued, and limit the one that has too little left.
	reason string
	limit  pack.Limit
	// kept is the quota that the pod must leave for those that go before it.
	kept ledger.Charges
}

// way is how a pod may come by its quota.
type way int

const (
	noWay way = iota
	// withinCards is for a pod that is admitted. It is also for one that may pass those that are, if it has room and they have none.
	withinCards
	// borrowing is for a pod that may run past its namespace's own cards, if it has room.
	borrowing
	// takingQuota is for a pod that can run only if others of its namespace leave.
	takingQuota
	// promoted is for a borrower that runs, and that its namespace's own cards now have room for.
	promoted
)

// offer is the nodes on which the scheduler has just accepted a pod, and evictions might make room.
type offer struct {
	at    time.Time
	sites []disruption.Site
}

func (e *entry) move(on event, now time.Time) {
	if next, changes := transitions[e.state][on]; changes {
		e.state, e.since = next, now
	}
}

// wake has the scheduler try the pod again. For one that has its gate, lifting that does.
func (e *entry) wake(now time.Time) {
	if !e.pod.Bound() && !e.pod.Constraints.Gated {
		e.wokenAt = now
	}
}

// timeout returns how long the pod's state lasts. Until the scheduler has tried a
// woken pod, a delay says only that the lifting of its gate or the scheduler is slow.
func (e *entry) timeout() time.Duration {
	if e.state == Woken && !e.pod.Bound() && !e.pod.Tried() && e.offer.at.IsZero() {
		return timeouts[Cleared]
	}
	return timeouts[e.state]
}
