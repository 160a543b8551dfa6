package allocator

import (
	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/extender/internal/ledger"
	"github.com/gpuslice/gpuslice/extender/internal/placement"
)

// ResizeStep is the extender's next write for a pod's resize. It applies to that version of the pod alone.
type ResizeStep struct {
	Pod    *ledger.Pod
	Status share.ResizeStatus
	// Annotations is nil if the allocation stays as it is.
	Annotations map[string]string
	// Growth is the reservation that the write needs, or nil.
	Growth *ledger.Assumption
}

// Due reports whether the step changes the pod.
func (s ResizeStep) Due() bool { return s.Annotations != nil || s.Status != s.Pod.Resize.Status }

// Waits reports whether the resize is held up by what other pods have.
func (s ResizeStep) Waits() bool {
	return s.Status.Reason == share.ResizeWaitingForRoom || s.Status.Reason == share.ResizeWaitingForQuota
}

// PlanResize returns the next step of a pod that the ledger lists as resizing. It commits nothing.
//
// A resize takes three writes. The extender books the larger of the two sizes, and names the new one as the target.
// The agent applies it, and says Done. Only then does the extender make the target the booking.
func (a *Allocator) PlanResize(pod *ledger.Pod) (ResizeStep, error) {
	r, s := pod.Resize, a.ledger.Snapshot()
	step := ResizeStep{Pod: pod, Status: r.Status}
	if a.ledger.Assumed(pod.UID) != nil {
		return step, nil
	}
	n, held := s.NodeOf(pod), r.Allocation.InForce(r.Status)
	next := held
	if booked := r.Status.Reason == share.ResizeDone || r.Status.AwaitsAgent() && held.Resizing(); !booked || r.Status.Subject != r.Subject {
		targets, reason, detail := placement.Targets(r, n)
		if reason == "" {
			next = held.Toward(targets)
			if step.Growth = ledger.NewGrowth(pod, next); step.Growth != nil {
				reason, detail = a.shortfall(s, step.Growth)
			}
		}
		if reason == "" {
			reason, detail = share.ResizeApplying, "it is booked, and the agent of node "+n.Name+" has yet to apply it"
		} else {
			// The agent must not go on with an earlier request's targets, and then call this one done.
			next, step.Growth = held.Withdrawn(), nil
		}
		step.Status = share.ResizeStatus{Subject: r.Subject, Reason: reason, Detail: detail}
	}
	var err error
	if next.Revision != r.Allocation.Revision {
		step.Annotations, err = n.ResizeAnnotations(pod, held, next)
	}
	return step, err
}

// shortfall has a growth take its turn as a new pod of the same priority would. So it
// takes neither room nor quota for which another pod's victims have been evicted.
func (a *Allocator) shortfall(s *ledger.Snapshot, growth *ledger.Assumption) (reason, detail string) {
	newcomer := &ledger.Pod{NamespacedName: growth.Pod.NamespacedName, Priority: growth.Pod.Priority, Constraints: &ledger.Constraints{}}
	n := s.NodeOf(growth.Pod)
	return growth.Shortfall(n, a.evaluator.Offers(newcomer, n), a.lessWaiters(s, newcomer, s.Limits(newcomer.Namespace, nil)))
}

// ReserveResize is PlanResize, with any growth reserved. That is the right to send the step once.
func (a *Allocator) ReserveResize(pod *ledger.Pod) (ResizeStep, error) {
	step, err := a.PlanResize(pod)
	if err == nil && step.Growth != nil {
		err = a.ledger.AssumeGrowth(step.Growth)
	}
	return step, err
}
