package enforcer

import (
	"fmt"
	"slices"

	"github.com/gpuslice/gpuslice/nodeagent/internal/podstore"
)

// LostCards says which of the cards that a pod still needs are lost, or gone from the node.
// It names only those that the driver has vouched for: a card that is slow, or that has
// reported an error, may still serve its pods. known is false while that cannot be told.
func (s Snapshot) LostCards(pod podstore.PodState) (all []string, known bool) {
	if s.DriverErr != nil || !s.Settled {
		return nil, false
	}
	for _, container := range pod.Current {
		for _, grant := range pod.Allocation.Grants(container) {
			switch state := s.States[grant.UUID]; {
			case state != nil && state.Lost():
				all = append(all, fmt.Sprintf("card %s is lost: the driver can no longer reach it", grant.UUID))
			case state != nil:
			case s.unidentified > 0:
				return nil, false // It may be one of those.
			case s.lostUnidentified > 0:
				all = append(all, fmt.Sprintf("card %s is lost or gone: the driver can no longer reach it", grant.UUID))
			default:
				all = append(all, fmt.Sprintf("card %s has gone: the node no longer has a card with that UUID", grant.UUID))
			}
		}
	}
	slices.Sort(all)
	return slices.Compact(all), true
}
