package placement

import (
	"fmt"
	"slices"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/extender/internal/ledger"
	"github.com/gpuslice/gpuslice/extender/internal/pack"
)

// ResizeStep is the extender's next write for a pod's resize. It applies to that version of the pod alone.
type ResizeStep struct {
	Status share.ResizeStatus
	// Annotations is nil if the allocation stays as it is.
	Annotations map[string]string
	// Growth must be reserved before the write, unless it is nil.
	Growth *ledger.Assumption
}

// Resize returns the next step of a pod whose resize is unfinished.
//
// A resize takes three writes. The extender books the larger of the two sizes, and names the new one as the target.
// The agent applies it, and says Done. Only then does the extender make the target the booking.
func (t Trial) Resize(pod *ledger.Pod) (step ResizeStep) {
	r, n := pod.Resize, t.Node(pod.Node)
	held := r.Allocation.InForce(r.Status)
	next := held
	step.Status = r.Status
	if booked := r.Status.Reason == share.ResizeDone || r.Status.AwaitsAgent() && held.Resizing(); !booked || r.Status.Subject != r.Subject {
		targets, reason, detail := targetsOf(r, n)
		if reason == "" {
			next = held.Toward(targets)
			step.Growth = ledger.NewGrowth(pod, n, next)
			reason, detail = t.shortfall(step.Growth)
		}
		if reason == "" {
			reason, detail = share.ResizeApplying, "it is booked, and the agent of node "+n.Name+" has yet to apply it"
		} else {
			// The agent must not go on with an earlier request's targets, and then call this one done.
			next, step.Growth = held.Withdrawn(), nil
		}
		step.Status = share.ResizeStatus{Subject: r.Subject, Reason: reason, Detail: detail}
	}
	if next.Revision == r.Allocation.Revision {
		return step
	}
	record, err := next.Encode()
	if err != nil {
		return ResizeStep{Status: share.ResizeStatus{Subject: r.Subject, Reason: share.ResizeInfeasible, Detail: err.Error()}}
	}
	step.Annotations = map[string]string{share.AllocationAnnotation: record}
	for _, c := range next.Containers {
		// A container that restarts is told the smaller of two sizes, until the agent has applied the new one.
		told := slices.Clone(next.Targets(c.Name))
		for i, g := range held.Grants(c.Name) {
			told[i].MemoryMiB = min(told[i].MemoryMiB, g.MemoryMiB)
		}
		if !slices.ContainsFunc(told, func(g share.Grant) bool { return n.Card(g.UUID) == nil }) {
			n.TellMemory(step.Annotations, c.Name, told, &r.Limits)
		}
	}
	return step
}

// shortfall says why a growth does not fit, as the reason and the detail of a share.ResizeStatus. The reason is
// empty if it fits. The detail has no figure that changes with other pods, since each change would be a write.
func (t Trial) shortfall(growth *ledger.Assumption) (reason, detail string) {
	if growth == nil {
		return "", ""
	}
	if excess := t.Account(growth.Pod).Excess(growth.Charges); excess != nil {
		return share.ResizeWaitingForQuota, fmt.Sprintf("%s, and has too little left for %s more", excess.Allowance(), excess.Need)
	}
	n := t.Node(growth.Node)
	for _, g := range growth.Added() {
		switch card := &n.View.Cards()[n.CardIndex(g.UUID)]; {
		case g.Use == (share.Use{}):
		case card.Withheld != "":
			return share.ResizeWaitingForRoom, fmt.Sprintf("card %s is %s", g.UUID, card.Withheld)
		case g.MemoryMiB > card.Free().MemoryMiB:
			return share.ResizeWaitingForRoom, fmt.Sprintf("it needs %d MiB more of card %s, which has less free", g.MemoryMiB, g.UUID)
		case g.ComputeMilli > card.Free().ComputeMilli:
			return share.ResizeWaitingForRoom, fmt.Sprintf("it needs %g%% more of the compute of card %s, which has less free", float64(g.ComputeMilli)/10, g.UUID)
		}
	}
	return "", ""
}

// targetsOf returns the grants that a resize asks for, by container. If it cannot
// have them whatever is free, it returns why, as the reason and the detail of a share.ResizeStatus.
func targetsOf(r *ledger.Resize, n *ledger.NodeInfo) (targets map[string][]share.Grant, reason, detail string) {
	if r.Unchecked {
		return nil, share.ResizeInfeasible, "the request missed the gpuslice webhook, so no policy has checked it: remove it, and resize the pod again"
	}
	var ceiling share.Ceiling
	if r.Limits.Resize != nil {
		ceiling = r.Limits.Resize.Ceiling
	}
	targets = map[string][]share.Grant{}
	for _, c := range r.Allocation.Containers {
		original, found := r.Limits.Share(c.Name)
		if !found {
			return nil, share.ResizeInfeasible, "the pod's records disagree about container " + c.Name
		}
		for _, g := range c.Cards {
			card := n.Card(g.UUID)
			if card == nil {
				return nil, share.ResizeWaitingForRoom, fmt.Sprintf("node %s does not report card %s", n.Name, g.UUID)
			}
			target := r.Limits.Resized(c.Name).LimitOn(card.UsableMiB)
			if why := neverFits(target.MemoryMiB, g.MemoryMiB, original, ceiling, card); why != "" {
				return nil, share.ResizeInfeasible, fmt.Sprintf("container %s asks for %d MiB of card %s, %s", c.Name, target.MemoryMiB, g.UUID, why)
			}
			targets[c.Name] = append(targets[c.Name], share.Grant{UUID: g.UUID, Use: target})
		}
	}
	return targets, "", ""
}

// neverFits makes the checks that the webhook cannot, since they need the card's size.
func neverFits(mib, bookedMiB int64, original share.Share, ceiling share.Ceiling, card *pack.Card) string {
	cards := int64(original.Cards)
	switch least := original.LimitOn(card.UsableMiB).MemoryMiB; {
	case mib == least:
	case mib < least:
		return fmt.Sprintf("which is less than its original request of %d MiB", least)
	case mib > card.UsableMiB:
		return fmt.Sprintf("which has %d MiB in all", card.UsableMiB)
	case mib <= bookedMiB:
	case card.WholeOnly:
		return "which can hold no share to its memory"
	case ceiling.MemoryMiB > 0 && mib*cards > ceiling.MemoryMiB:
		return fmt.Sprintf("and policy's share.max.memory allows %d MiB", ceiling.MemoryMiB/cards)
	case !ceiling.MemoryFraction.IsZero() && mib > ceiling.MemoryFraction.Of(card.UsableMiB):
		return fmt.Sprintf("and policy's share.max.gpu of %s allows %d MiB", ceiling.MemoryFraction, ceiling.MemoryFraction.Of(card.UsableMiB))
	}
	return ""
}
