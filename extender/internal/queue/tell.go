package queue

import (
	"fmt"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/extender/internal/podstatus"
)

// reasonReplacesIdle is that of ConditionReclaimable on a pod that waits, and tells the next extender that it may evict nobody.
const reasonReplacesIdle = "ReplacesIdlePod"

// tell asks for the status that a waiting pod should have. No message has a figure that changes with other pods, since each change would be a write.
func (p *pass) tell(e *entry) {
	// A write to a pod that is being bound would only make its Binding fail.
	hold := p.holdOf(e)
	if e.state == Arrived || e.state == Placed || hold != nil && hold.Reserved || p.ledger.Pod(e.pod.UID) == nil {
		return
	}
	patch := podstatus.For(e.pod, p.now).Flag(share.ConditionQueued, e.turn.reason, e.message())
	if e.state == Queued {
		patch.Hide(share.ReasonOverQuota, e.message())
	} else {
		patch.Show(share.ReasonOverQuota, "it is now the pod's turn, and no node had room for it at the scheduler's last try")
		patch.Ungated = e.pod.Constraints.Gated && e.state != Evicting
	}
	var nominated, keptOn string
	if hold != nil && e.state.nominates() {
		nominated = hold.Node
	}
	patch.Nominate(nominated)
	if !e.wokenAt.IsZero() {
		patch.Wake(e.wokenAt)
	}
	if kept := p.keptFor(e); kept != nil {
		keptOn = kept.Node
	}
	patch.Flag(share.ConditionPlaceKept, when(keptOn != "", share.ReasonWaitedLong),
		"the pod has waited long, so a place on node "+keptOn+" is left to empty for it")
	patch.Flag(share.ConditionBorrowing, when(hold != nil && hold.Pod.Borrowing, share.ReasonPastOwnCards),
		"the pod runs past its namespace's own cards, and is evicted if a pod within another's needs the room")
	patch.Flag(share.ConditionReclaimable, when(e.pod.ReplacesIdle, reasonReplacesIdle),
		"the pod replaces one that was evicted for being idle, so it waits for room and evicts nobody")
	p.write(patch)
}

// message is that of ConditionQueued.
func (e *entry) message() string {
	switch e.turn.reason {
	case "":
		return ""
	case share.ReasonGangIncomplete:
		if e.pod.GangSize == 0 {
			return "the pod's PodGroup does not exist, or has fewer share pods than its minCount"
		}
		return fmt.Sprintf("the pod's gang starts once %d of its share pods exist and have no other scheduling gate", e.pod.GangSize)
	case share.ReasonGangWaiting:
		return "the pod's gang starts once there is room for all of its pods"
	}
	message := e.turn.limit.Allowance() + ", and has too little left for the pod"
	if len(e.gang) > 1 {
		message += "'s gang"
	}
	if e.turn.way == borrowing {
		message += ". It will borrow once there is room"
	}
	return message
}

func when(condition bool, reason string) string {
	if condition {
		return reason
	}
	return ""
}
