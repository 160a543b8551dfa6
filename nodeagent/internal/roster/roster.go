// Package roster knows the node's share pods: which container is whose, what
// each was given, and whether it may start.
//
// It hears from the API server and from the container runtime, in either
// order. Either can be away, and what they last said outlives the agent in a checkpoint.
package roster

import (
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuslice/gpuslice/api/share"
)

// Roster is safe for concurrent use.
type Roster struct {
	mu   sync.Mutex
	pods map[string]*entry
	// usableMiB is each card's size, by UUID.
	usableMiB map[string]int64
	// changed is closed and replaced at each change.
	changed chan struct{}
	synced  chan struct{}
}

// entry is kept while the API server lists its pod or the runtime runs one of its containers.
type entry struct {
	Pod *Pod `json:"pod"`
	// Admitted is set once the pod has passed the last check. From then on it holds its cards.
	Admitted bool `json:"admitted,omitempty"`
	// Listing is nil while the API server lists no such pod.
	Listing *listing `json:"listing,omitempty"`
	// Running holds the names of the containers that the runtime has announced, by ID.
	Running map[string]string `json:"-"`
}

// listing is what the API server last said of a pod.
type listing struct {
	Booked      map[string]share.Use `json:"booked,omitempty"`
	Names       map[string]string    `json:"names,omitempty"`
	Waiting     []string             `json:"waiting,omitempty"`
	Started     time.Time            `json:"started,omitzero"`
	Terminating bool                 `json:"terminating,omitempty"`
	Ended       bool                 `json:"ended,omitempty"`

	// fresh is false for a listing from the checkpoint.
	fresh bool
}

// New returns an empty Roster.
func New() *Roster {
	return &Roster{
		pods: map[string]*entry{}, usableMiB: map[string]int64{},
		changed: make(chan struct{}), synced: make(chan struct{}),
	}
}

// Changed returns a channel that is closed at the next change.
func (r *Roster) Changed() <-chan struct{} {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.changed
}

// Synced returns a channel that is closed once every pod of the node is known.
func (r *Roster) Synced() <-chan struct{} { return r.synced }

// update makes a change under the lock, drops the entries that it has ended, and announces it.
func (r *Roster) update(change func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	change()
	maps.DeleteFunc(r.pods, func(_ string, e *entry) bool { return e.Listing == nil && len(e.Running) == 0 })
	close(r.changed)
	r.changed = make(chan struct{})
}

// enter returns a pod's entry. The records that were seen first stay.
func (r *Roster) enter(pod *Pod) *entry {
	if r.pods[pod.UID] == nil {
		r.pods[pod.UID] = &entry{Pod: pod}
	}
	return r.pods[pod.UID]
}

// Observe takes note of a pod as the API server shows it.
func (r *Roster) Observe(pod *corev1.Pod) {
	p := fromObject(pod)
	if p == nil {
		return
	}
	r.update(func() {
		e := r.enter(p)
		e.Listing = &listing{
			Booked:      e.Pod.Allocation.Booked(&pod.Spec),
			Names:       map[string]string{},
			Waiting:     waiting(e.Pod, pod),
			Terminating: pod.DeletionTimestamp != nil,
			Ended:       pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed,
			fresh:       true,
		}
		if pod.Status.StartTime != nil {
			e.Listing.Started = pod.Status.StartTime.Time
		}
		running := map[string]bool{}
		for _, s := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses, pod.Status.EphemeralContainerStatuses) {
			if _, id, found := strings.Cut(s.ContainerID, "://"); found {
				e.Listing.Names[id], running[id] = s.Name, s.State.Running != nil
			}
		}
		// The runtime announces no stop for a container that failed to start.
		maps.DeleteFunc(e.Running, func(id, _ string) bool { return e.Listing.Ended && !running[id] })
	})
}

// Forget takes note that the API server no longer lists a pod.
func (r *Roster) Forget(uid string) {
	r.update(func() {
		if e := r.pods[uid]; e != nil {
			e.Listing = nil
		}
	})
}

// MarkSynced takes note that every pod that the API server lists has been observed. It is called once.
func (r *Roster) MarkSynced() {
	r.update(func() {
		for _, e := range r.pods {
			if e.Listing != nil && !e.Listing.fresh {
				e.Listing = nil
			}
		}
		close(r.synced)
	})
}

// SetCard takes note of a card's usable memory.
func (r *Roster) SetCard(uuid string, usableMiB int64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.usableMiB[uuid] = usableMiB
}

// Container is a container of a share pod, as the runtime announces it.
type Container struct {
	Pod      *Pod
	ID, Name string
	// Admitted is set if it is known to have passed the last check.
	Admitted bool
}

// SetRunning replaces all that the runtime has announced.
func (r *Roster) SetRunning(containers []Container) {
	r.update(func() {
		for _, e := range r.pods {
			e.Running = nil
		}
		for _, c := range containers {
			r.run(c)
		}
	})
}

func (r *Roster) run(c Container) {
	e := r.enter(c.Pod)
	if e.Running == nil {
		e.Running = map[string]string{}
	}
	e.Running[c.ID] = c.Name
	e.Admitted = e.Admitted || c.Admitted
}

// Stopped takes note that a container has ended.
func (r *Roster) Stopped(podUID, containerID string) {
	r.update(func() {
		if e := r.pods[podUID]; e != nil {
			delete(e.Running, containerID)
		}
	})
}

// Member is a pod with its state.
type Member struct {
	*Pod
	// Ended is set if the pod has succeeded or failed.
	Ended bool
	// Current names the share containers that are using the pod's booking, or are next to.
	Current []string
}

// Members returns every pod, in no order.
func (r *Roster) Members() []Member {
	r.mu.Lock()
	defer r.mu.Unlock()
	members := make([]Member, 0, len(r.pods))
	for _, e := range r.pods {
		m := Member{Pod: e.Pod, Ended: e.ended()}
		for _, c := range e.Pod.Limits.Containers {
			if !m.Ended && (e.Listing == nil || !slices.Contains(e.Listing.Waiting, c.Name)) {
				m.Current = append(m.Current, c.Name)
			}
		}
		members = append(members, m)
	}
	return members
}

// Pod returns the pod with the UID, or nil.
func (r *Roster) Pod(uid string) *Pod {
	r.mu.Lock()
	defer r.mu.Unlock()
	if e := r.pods[uid]; e != nil {
		return e.Pod
	}
	return nil
}

// Idle reports whether no share pod is on the node, other than those that have ended.
func (r *Roster) Idle() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, e := range r.pods {
		if !e.ended() {
			return false
		}
	}
	return true
}

func (e *entry) ended() bool { return e.Listing != nil && e.Listing.Ended }
