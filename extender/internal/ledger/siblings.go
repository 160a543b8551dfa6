package ledger

import (
	"slices"
	"unique"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/gpuslice/gpuslice/api/share"
)

// controller names the controller that the pods called siblings have in common. The zero value is none.
type controller = unique.Handle[types.UID]

func controllerOf(pod *corev1.Pod) (c controller) {
	if owner := metav1.GetControllerOfNoCopy(pod); owner != nil {
		c = unique.Make(owner.UID)
	}
	return c
}

// antiAffinity returns how firmly an unbound pod keeps off its siblings' cards. It is empty if it does not.
func (p *Pod) antiAffinity() share.AntiAffinity {
	if p.controller == (controller{}) || p.Demand == nil {
		return ""
	}
	return p.Demand.AntiAffinity()
}

// Siblings counts, on each card, the pods that an unbound pod's card anti-affinity keeps it from: those bound
// or assumed here, bar the absent, and those that are planned. It returns nil if there are none.
func (n *NodeInfo) Siblings(pod *Pod, absent []*Pod, planned []*Assumption) (counts []int) {
	rule := pod.antiAffinity()
	if rule == "" || n.Inventory == nil {
		return nil
	}
	cards := n.Inventory.Cards
	count := func(other *Pod, grants []share.Grant) {
		// The card of a sibling that is leaving is the best one for its replacement, if they may overlap.
		leaving := other.Terminating && rule == share.AntiAffinityPreferred
		if other.controller != pod.controller || other.Namespace != pod.Namespace || leaving || other.Is(pod) || slices.ContainsFunc(absent, other.Is) {
			return
		}
		if counts == nil {
			counts = make([]int, len(cards))
		}
		for _, g := range grants {
			if i := cardIndex(cards, g.UUID); i >= 0 {
				counts[i]++
			}
		}
	}
	for _, other := range n.Pods {
		count(other, other.Booked)
	}
	for _, assumptions := range [...][]*Assumption{n.Assumed, planned} {
		for _, a := range assumptions {
			count(a.Pod, a.booked)
		}
	}
	return counts
}

// besideSibling reports whether the assumption would break its pod's required card anti-affinity.
func (a *Assumption) besideSibling(n *NodeInfo, absent []*Pod) bool {
	if a.Pod.antiAffinity() != share.AntiAffinityRequired {
		return false
	}
	counts := n.Siblings(a.Pod, absent, nil)
	return counts != nil && slices.ContainsFunc(a.booked, func(g share.Grant) bool { return counts[cardIndex(n.Inventory.Cards, g.UUID)] > 0 })
}
