package placement

import (
	"fmt"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/extender/internal/ledger"
	"github.com/gpuslice/gpuslice/extender/internal/pack"
)

// Targets returns the grants that a resize asks for, by container. If it cannot
// have them whatever is free, it returns why, as the reason and the detail of a share.ResizeStatus.
func Targets(r *ledger.Resize, n *ledger.NodeInfo) (targets map[string][]share.Grant, reason, detail string) {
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

// Offers returns what a node offers a pod that is yet to be placed, once the nominated pods that go before it have theirs.
func (e *Evaluator) Offers(pod *ledger.Pod, n *ledger.NodeInfo) *pack.Node {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.view(pod, n, nil)
}
