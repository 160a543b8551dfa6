package podstore

import (
	"cmp"
	"maps"
	"reflect"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuslice/gpuslice/api/share"
)

// A pod may have grown since the checkpoint, which is at most a moment behind, and since its
// creation, which is all that the runtime knows of. These give the API server time to say so.
const checkpointGrace, runtimeGrace = 5 * time.Second, time.Minute

// revision is a later allocation of a pod than the one that is enforced.
type revision struct {
	allocation share.Allocation
	booked     map[string]share.Use
}

// revisionOf returns the allocation that is in force for a pod, if a resize has changed it since the entry's.
// A watch that restarts can show an earlier revision again.
func (e *entry) revisionOf(seen *Pod, pod *corev1.Pod) *revision {
	a := seen.Allocation.InForce(share.ResizeStatusOf(pod))
	if a.Revision == 0 || a.Revision < e.Pod.Allocation.Revision || reflect.DeepEqual(a, e.Pod.Allocation) {
		return nil
	}
	return &revision{allocation: a, booked: a.Booked(&pod.Spec)}
}

// admitResizes adopts each revision, unless it would overbook a card. The extender takes the
// room of a pod that was deleted by force for free, though its containers may still run.
func (s *Snapshot) admitResizes() {
	for _, e := range s.pods {
		if e.Listing == nil || e.next == nil {
			continue
		}
		grown := maps.Clone(e.next.booked)
		maps.DeleteFunc(grown, func(uuid string, use share.Use) bool {
			return use.Max(e.Listing.Booked[uuid]) == e.Listing.Booked[uuid]
		})
		if e.Admitted && s.fit(e, grown, (*entry).held) != nil {
			continue
		}
		e.Pod, e.Listing = new(*e.Pod), new(*e.Listing)
		e.Pod.Allocation, e.Listing.Booked, e.next = e.next.allocation, e.next.booked, nil
	}
}

// grace returns for how long after the agent's start a pod's limit is too uncertain to kill by.
func (s *Snapshot) grace(e *entry) time.Duration {
	switch {
	case e.restored:
		return checkpointGrace
	case e.Listing == nil && !s.synced:
		return runtimeGrace
	}
	return 0
}

// Resized is a pod whose allocation has changed since it was bound.
type Resized struct {
	*Pod
	// Containers holds the names of its containers by ID. Some may have ended.
	Containers map[string]string
}

// Resized returns the resized pods that the API server has confirmed, in the order of their UIDs.
func (s *Snapshot) Resized() (pods []Resized) {
	for _, e := range s.pods {
		if e.Pod.Allocation.Revision > 0 && e.Listing != nil && !e.restored && !e.ended() {
			containers := maps.Clone(e.Running)
			maps.Copy(containers, e.Listing.Names)
			pods = append(pods, Resized{Pod: e.Pod, Containers: containers})
		}
	}
	slices.SortFunc(pods, func(a, b Resized) int { return cmp.Compare(a.UID, b.UID) })
	return pods
}

// Target is Grant, as it is to be once a resize is done.
func (p *Pod) Target(container, uuid string) share.Use {
	return useOf(p.Allocation.Targets(container), uuid)
}
