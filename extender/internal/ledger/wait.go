package ledger

import (
	"cmp"
	"iter"
	"maps"
	"slices"
	"time"
)

const (
	// smallestSample is the number of feasible nodes below which the scheduler
	// has looked at every node. From there on it may have stopped early.
	smallestSample = 100
	// A pod is called to maxCalls nodes at most within callWindow, and to each
	// once: the scheduler may refuse it there for reasons that the ledger can't see.
	// By the window's end the scheduler has tried the pod again of its own accord.
	maxCalls   = 8
	callWindow = 5 * time.Minute
	// preemptionDelay gives the scheduler's own preemption the first turn, and
	// preemptionPause lets the watch show one preemption before the next is weighed.
	preemptionDelay = time.Second
	preemptionPause = 5 * time.Second
)

// waiter is a share pod that was tried and found no place.
type waiter struct {
	pod *Pod
	// refused marks a pod that an extender may have refused. The scheduler
	// knows by itself when to retry the others, so they are never called.
	refused bool
	// unsearched marks a pod that may fit on a node where nothing has changed.
	unsearched bool
	// called holds when the pod was called to each node.
	called map[string]time.Time
	// nominated is the node of the last call, until that is withdrawn.
	nominated string
	// crowded names nodes that the scheduler accepts, and where pods of lower
	// priority hold the cards. They are weighed once preemptAt has passed.
	crowded   []string
	preemptAt time.Time
}

// Call is a change to a pod that makes the scheduler try it again.
type Call struct {
	Pod  Ref
	Kind CallKind
	// Node is where the pod is to be tried first.
	Node string
	// Victims must leave that node.
	Victims []Ref
}

// CallKind says why a pod is called.
type CallKind string

const (
	// Wake nominates a node that has room. It applies only to this version of the pod.
	Wake CallKind = "wake"
	// Withdraw ends such a nomination. It applies only to this version of the pod.
	Withdraw CallKind = "withdraw"
	// Preempt evicts the victims and nominates their node.
	Preempt CallKind = "preempt"
	// Settle makes a new version of a pod, after which a Binding that is in doubt can't be stored.
	Settle CallKind = "settle"
)

// noteWaiter follows a pod that the watch shows.
func (l *Ledger) noteWaiter(pod *Pod) {
	switch w := l.waiters[pod.UID]; {
	case !pod.Shares() || pod.leaving:
		delete(l.waiters, pod.UID)
	case w != nil && pod.Version >= w.pod.Version:
		// The scheduler takes a nomination away when it has tried that node in vain.
		if w.nominated != "" && w.pod.wish.nominated == w.nominated && pod.wish.nominated == "" {
			l.liftHold(pod.UID)
		}
		w.pod = pod
	case w == nil && pod.wish.unschedulable:
		l.waiters[pod.UID] = &waiter{pod: pod}
	}
}

// noteRefusal follows a pod that fits on none of the nodes that the scheduler offered.
func (l *Ledger) noteRefusal(pod *Pod, offered, crowded []string) {
	if pod = l.newest(pod); l.gone(pod) || !pod.Shares() {
		return
	}
	w := l.waiters[pod.UID]
	if w == nil {
		w = &waiter{}
		l.waiters[pod.UID] = w
	}
	w.pod, w.refused = pod, true
	w.unsearched = w.unsearched || len(offered) >= smallestSample
	// The scheduler accepts these nodes, so they are worth another call once they have room.
	maps.DeleteFunc(w.called, func(name string, _ time.Time) bool { return slices.Contains(offered, name) })
	if !pod.wish.preempts {
		return
	}
	if earliest := l.clock.Now().Add(preemptionDelay); w.crowded == nil && w.preemptAt.Before(earliest) {
		w.preemptAt = earliest
	}
	w.crowded = crowded
}

// Calls ends the holds that have expired, and returns the changes to pods that
// are due. The scheduler retries a refused pod when a pod or a node changes, and
// on a sample of the nodes. So it misses room that appears in a GPUNode, in a
// hold's expiry or on a later watch than its own, and room on few nodes of many.
func (l *Ledger) Calls() []Call {
	calls, queue, roomy := l.due()
	for _, w := range queue {
		// The lock is taken for each pod, so that a long queue delays no decision.
		l.mu.Lock()
		if call, found := l.call(w, roomy); found {
			calls = append(calls, call)
		}
		l.mu.Unlock()
	}
	return calls
}

// due returns the calls that settle doubts, the waiters that may have a call
// coming in the scheduler's order, and the nodes where room has appeared.
func (l *Ledger) due() (calls []Call, queue []*waiter, roomy []string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	now := l.clock.Now()
	for _, c := range l.claims {
		switch {
		case c.doubted:
			c.doubted = false
			calls = append(calls, Call{Pod: c.pod.Ref, Kind: Settle})
		case !c.reserved && now.After(c.expires):
			l.release(c)
		}
	}
	roomy = slices.Collect(maps.Keys(l.roomy))
	clear(l.roomy)
	for _, w := range l.waiters {
		if w.refused && (len(roomy) > 0 || w.unsearched || w.nominated != "" || w.crowded != nil) {
			queue = append(queue, w)
		}
	}
	slices.SortFunc(queue, func(a, b *waiter) int {
		return cmp.Or(
			cmp.Compare(b.pod.priority, a.pod.priority),
			a.pod.wish.created.Compare(b.pod.wish.created),
			cmp.Compare(a.pod.UID, b.pod.UID),
		)
	})
	return calls, queue, roomy
}

func (l *Ledger) call(w *waiter, roomy []string) (Call, bool) {
	pod := w.pod
	if l.waiters[pod.UID] != w || l.claims[pod.UID] != nil {
		return Call{}, false
	}
	now := l.clock.Now()
	names := slices.Values(roomy)
	// A nomination that outlives its hold has failed.
	failed := w.nominated
	if w.unsearched || failed != "" {
		names = maps.Keys(l.nodes)
	}
	w.unsearched, w.nominated = false, ""

	if n := l.search(w, names); n != nil {
		if w.called == nil {
			w.called = map[string]time.Time{}
		}
		w.called[n.name], w.nominated, w.crowded = now, n.name, nil
		l.hold(pod, n, l.viewFor(pod, n))
		return Call{Pod: pod.Ref, Kind: Wake, Node: n.name}, true
	}
	if w.crowded != nil && !now.Before(w.preemptAt) {
		crowded := w.crowded
		w.crowded, w.preemptAt = nil, now.Add(preemptionPause)
		if call, found := l.preemptAmong(pod, crowded); found {
			return call, true
		}
	}
	if failed != "" && failed == pod.wish.nominated {
		return Call{Pod: pod.Ref, Kind: Withdraw, Node: failed}, true
	}
	return Call{}, false
}

// search returns the best of the named nodes that has room for a waiter now, or nil.
func (l *Ledger) search(w *waiter, names iter.Seq[string]) *node {
	now := l.clock.Now()
	maps.DeleteFunc(w.called, func(_ string, at time.Time) bool { return now.Sub(at) > callWindow })
	if len(w.called) >= maxCalls {
		return nil
	}
	var best bid
	pod := w.pod
	placer, admits, liking := l.placer(pod), pod.wish.admission(), pod.wish.liking()
	for name := range names {
		n := l.nodes[name]
		if n == nil || n.inventory == nil {
			continue
		}
		view := l.viewFor(pod, n)
		verdict := placer.Judge(pod.demand, view)
		if _, called := w.called[name]; called || verdict.Refused() || !view.Hosts(pod.demand) {
			continue
		}
		if b := (bid{node: n, liking: liking(n.machine), score: verdict.Score}); b.beats(best) && admits(n.machine) {
			best = b
		}
	}
	return best.node
}

// Retry notes that a call could not be made, so that Calls weighs the pod again.
func (l *Ledger) Retry(call Call) {
	l.mu.Lock()
	defer l.mu.Unlock()
	uid := call.Pod.UID
	c, w := l.claims[uid], l.waiters[uid]
	switch {
	case call.Kind == Settle:
		if c != nil && c.reserved {
			c.doubted = true
		}
	case w == nil:
	case call.Kind == Withdraw:
		w.nominated = call.Node
	default:
		// A hold that Choose has made since stands on another record of the pod.
		if c != nil && c.pod.Ref == call.Pod && c.node.name == call.Node {
			l.liftHold(uid)
		}
		delete(w.called, call.Node)
		w.unsearched, w.nominated = true, ""
	}
}
