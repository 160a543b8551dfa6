// Package ledger records what is taken of the cluster's cards, and hands out
// immutable snapshots of that. It has no client, and decides nothing.
//
// A card is taken in one of three ways:
//
//   - A booking is a bound pod's allocation. It lasts until the watch shows
//     that the pod has ended or is gone.
//   - A reservation covers a Binding in flight. The Binding names the version
//     of the pod to which it applies, so the reservation lasts until the watch
//     shows any later version, or no pod. No timer ends it. The write by
//     which a bound pod grows is covered in the same way.
//   - A hold keeps a pod's place from filter to bind, or while its victims are
//     evicted. It expires, and it gives way to a pod of higher priority.
package ledger

import (
	"slices"
	"sync"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/gpuslice/gpuslice/extender/internal/pack"
)

// Ledger is safe for concurrent use. It keeps the records that it is given,
// which the caller must not change afterwards.
type Ledger struct {
	mu sync.Mutex
	// pods holds what the watch has shown.
	pods    map[types.UID]*Pod
	assumed map[types.UID]*Assumption
	// resizing holds those of pods that have a Resize.
	resizing map[types.UID]*Pod
	// settled is the latest version of a pod that has ended a reservation.
	settled Version
	// The current state is base, with the nodes in edited laid over it. No
	// snapshot has those yet, so they can be changed in place.
	base   Snapshot
	edited map[string]*NodeInfo
}

// New returns an empty ledger.
func New() *Ledger {
	return &Ledger{
		pods:     map[types.UID]*Pod{},
		assumed:  map[types.UID]*Assumption{},
		base:     Snapshot{budgets: map[string][]*Budget{}, namespaces: map[string]*Namespace{}, kinds: map[pack.Kind]int{}},
		resizing: map[types.UID]*Pod{},
		edited:   map[string]*NodeInfo{},
	}
}

// Pod returns a pod as the watch last showed it, or nil.
func (l *Ledger) Pod(uid types.UID) *Pod {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.pods[uid]
}

// Latest takes a pod from another source than the watch, which may be ahead of
// it or behind. It returns the later of the two versions, or nil if the pod is gone.
func (l *Ledger) Latest(pod *Pod) *Pod {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.latest(pod)
}

func (l *Ledger) latest(pod *Pod) *Pod {
	switch seen := l.pods[pod.UID]; {
	case seen != nil && seen.Version >= pod.Version:
		return seen
	case seen == nil && pod.Version <= l.base.Version:
		return nil
	}
	return pod
}

// SetPod records a pod that the watch shows as added or changed. One that has ended is removed.
func (l *Ledger) SetPod(pod *Pod) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.base.Version = pod.Version
	l.setPod(pod)
}

// ReplacePods records the list of all pods at one version.
func (l *Ledger) ReplacePods(pods []*Pod, version Version) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.base.Version = version
	listed := make(sets.Set[types.UID], len(pods))
	for _, pod := range pods {
		listed.Insert(pod.UID)
		l.setPod(pod)
	}
	for uid := range l.pods {
		if !listed.Has(uid) {
			l.deletePod(uid)
		}
	}
	for _, a := range l.assumed {
		if l.latest(a.Pod) == nil {
			l.forget(a)
		}
	}
}

func (l *Ledger) setPod(pod *Pod) {
	if pod.Ended {
		l.deletePod(pod.UID)
		return
	}
	if old := l.pods[pod.UID]; old != nil && old.location() != "" {
		n := l.edit(old.location())
		n.removePod(old)
		if old.location() != pod.location() || old.requests != pod.requests || old.controller != pod.controller || !slices.Equal(old.Booked, pod.Booked) {
			l.markFreed(n)
		}
	}
	if pod.Bound() {
		// A bound pod is never placed again, and bound pods are most of the ledger's memory.
		pod.Demand = nil
	}
	l.pods[pod.UID] = pod
	if delete(l.resizing, pod.UID); pod.Resize != nil {
		l.resizing[pod.UID] = pod
	}
	if name := pod.location(); name != "" {
		l.edit(name).addPod(pod)
	}
	if a := l.assumed[pod.UID]; a != nil && (pod.Bound() && !a.grows() || a.Reserved && pod.Version > a.Pod.Version) {
		l.settled = max(l.settled, pod.Version)
		l.forget(a)
	}
}

func (l *Ledger) deletePod(uid types.UID) {
	if old := l.pods[uid]; old != nil && old.location() != "" {
		l.markFreed(l.edit(old.location())).removePod(old)
	}
	delete(l.pods, uid)
	delete(l.resizing, uid)
	if a := l.assumed[uid]; a != nil {
		l.forget(a)
	}
}

// node returns a node's current state, for reading.
func (l *Ledger) node(name string) *NodeInfo {
	if n := l.edited[name]; n != nil {
		return n
	}
	return l.base.Node(name)
}

// edit returns a node for changing. It adds the node if need be, since pods,
// Nodes and GPUNodes arrive in any order.
func (l *Ledger) edit(name string) *NodeInfo {
	if l.edited[name] == nil {
		l.edited[name] = l.base.Node(name).clone()
	}
	return l.edited[name]
}

// markFreed notes a change to an edited node that may let a waiting pod in.
func (l *Ledger) markFreed(n *NodeInfo) *NodeInfo {
	l.base.Generation++
	n.FreedAt = l.base.Generation
	return n
}
