// Package ledger keeps the books of the cluster's cards, and decides on them.
// It has no client: it is told what the watches show, and returns what to write.
//
// A card is taken in one of three ways:
//
//   - A booking is a bound pod's allocation. It lasts until the watch shows
//     that the pod has ended or is gone.
//   - A reservation covers a Binding that is on its way. The Binding names the
//     version of the pod to which it applies, so the reservation lasts until
//     the watch shows any later version, or no pod. No timer ends it.
//   - A hold keeps the place that a pod was offered until it is bound. It
//     expires, and nothing but the quality of the packing rests on it.
package ledger

import (
	"cmp"
	"slices"
	"sync"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/clock"

	"github.com/gpuslice/gpuslice/extender/internal/pack"
)

// Ledger is safe for concurrent use. It keeps the records that it is given,
// which the caller must not use afterwards.
type Ledger struct {
	clock clock.PassiveClock

	mu sync.Mutex
	// packer places every pod but those of the spreading profile.
	packer, spreader *pack.Placer
	nodes            map[string]*node
	// pods holds what the watch has shown, which is every change up to position.
	pods     map[types.UID]*Pod
	position Version
	claims   map[types.UID]*claim
	// budgets is by namespace, then name.
	budgets map[string]map[string]*Budget
	waiters map[types.UID]*waiter
	// roomy names the nodes on which room has appeared since waiters were last called.
	roomy map[string]struct{}
}

// New returns an empty ledger that packs by the given strategy.
func New(strategy pack.Strategy, clock clock.PassiveClock) (*Ledger, error) {
	packer, err := pack.NewPlacer(strategy)
	if err != nil {
		return nil, err
	}
	spreader, err := pack.NewPlacer(pack.Spread)
	if err != nil {
		return nil, err
	}
	return &Ledger{
		clock:    clock,
		packer:   packer,
		spreader: spreader,
		nodes:    map[string]*node{},
		pods:     map[types.UID]*Pod{},
		claims:   map[types.UID]*claim{},
		budgets:  map[string]map[string]*Budget{},
		waiters:  map[types.UID]*waiter{},
		roomy:    map[string]struct{}{},
	}, nil
}

// Position returns the version up to which the ledger knows every change to a pod.
func (l *Ledger) Position() Version {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.position
}

// SetPod takes in a pod that the watch shows as added or changed.
func (l *Ledger) SetPod(pod *Pod) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.position = pod.Version
	l.setPod(pod)
}

// DeletePod takes out a pod that the watch shows as gone.
func (l *Ledger) DeletePod(pod *Pod) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.position = pod.Version
	l.forget(pod.UID)
}

// ReplacePods takes in the list of all pods at one version.
func (l *Ledger) ReplacePods(pods []*Pod, version Version) {
	// The packer weighs recent pods more, so it meets the oldest first.
	slices.SortFunc(pods, func(a, b *Pod) int { return cmp.Compare(a.Version, b.Version) })
	listed := make(map[types.UID]bool, len(pods))
	for _, pod := range pods {
		listed[pod.UID] = true
	}

	l.mu.Lock()
	defer l.mu.Unlock()
	first := l.position == 0
	l.position = version
	for uid := range l.pods {
		if !listed[uid] {
			l.forget(uid)
		}
	}
	for _, pod := range pods {
		l.setPod(pod)
	}
	for uid, c := range l.claims {
		if l.gone(c.pod) {
			l.forget(uid)
		}
	}
	for uid, w := range l.waiters {
		if l.gone(w.pod) {
			l.forget(uid)
		} else if first {
			// Whom the extender refused before it was restarted is not known.
			w.refused, w.unsearched = true, true
		}
	}
}

func (l *Ledger) setPod(pod *Pod) {
	if pod.ended {
		l.forget(pod.UID)
		return
	}
	old := l.pods[pod.UID]
	if old == nil && pod.ours {
		l.packer.Observe(pod.demand)
	}
	l.pods[pod.UID] = pod
	if name := pod.place(); name != "" {
		l.node(name).put(pod)
	}
	if old != nil && (old.place() != pod.place() || pod.host != old.host) {
		l.vacate(old, pod)
	}

	if c := l.claims[pod.UID]; c != nil && (pod.node != "" || c.reserved && pod.Version > c.pod.Version) {
		l.release(c)
	}
	l.noteWaiter(pod)
	if pod.node != "" {
		// A bound pod is never placed again, and bound pods are most of the ledger.
		pod.demand = nil
	}
}

// vacate notes that a pod takes less of its place than it did. now is nil for a pod that is gone.
func (l *Ledger) vacate(old, now *Pod) {
	n := l.nodes[old.place()]
	if n == nil {
		return
	}
	if now == nil || now.place() != n.name {
		n.remove(old.UID)
	}
	l.roomOn(n)
}

func (l *Ledger) forget(uid types.UID) {
	if old := l.pods[uid]; old != nil {
		delete(l.pods, uid)
		l.vacate(old, nil)
	}
	if c := l.claims[uid]; c != nil {
		l.release(c)
	}
	delete(l.waiters, uid)
}

// gone reports whether a pod that was learnt of by another route than the watch no longer exists.
func (l *Ledger) gone(pod *Pod) bool {
	return l.pods[pod.UID] == nil && pod.Version <= l.position
}

// newest returns the later of this version of a pod and the watch's.
func (l *Ledger) newest(pod *Pod) *Pod {
	if seen := l.pods[pod.UID]; seen != nil && seen.Version >= pod.Version {
		return seen
	}
	return pod
}

// node returns the named node, which it adds if need be: pods, Nodes and GPUNodes arrive in any order.
func (l *Ledger) node(name string) *node {
	n := l.nodes[name]
	if n == nil {
		n = &node{name: name}
		l.nodes[name] = n
	}
	return n
}

// roomOn notes a change to a node that may let a waiting pod in.
func (l *Ledger) roomOn(n *node) {
	n.view = nil
	switch {
	case n.unused():
		delete(l.nodes, n.name)
	case n.inventory != nil:
		l.roomy[n.name] = struct{}{}
	}
}

// views yields the state of each node that has cards.
func (l *Ledger) views(yield func(*pack.Node) bool) {
	for _, n := range l.nodes {
		if n.inventory != nil && !yield(n.current()) {
			return
		}
	}
}

func (l *Ledger) placer(pod *Pod) *pack.Placer {
	if pod.wish.spread {
		return l.spreader
	}
	return l.packer
}
