package ledger

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/extender/internal/pack"
)

var (
	// ErrBound means that the pod is already bound to the node that was asked for.
	ErrBound = errors.New("the pod is already bound to this node")
	// ErrStale means that the ledger has changed since the snapshot, and the pod must be placed again.
	ErrStale = errors.New("the placement is out of date")
)

// Assumption is a pod's place on a node, chosen on a snapshot. Assume commits it
// as a reservation or a hold, after which it must not be changed. A pod has one at most.
type Assumption struct {
	// Pod is the version that a Binding must name as its precondition.
	Pod  *Pod
	Node string
	// Victims must leave before the pod fits.
	Victims []*Pod
	// Reserved marks a reservation. Otherwise this is a hold, which lasts until Expires.
	Reserved bool
	Expires  time.Time

	inventory  *Inventory
	allocation share.Allocation
	booked     []share.Grant
}

// NewAssumption returns the assumption of a placement on the node.
func NewAssumption(pod *Pod, n *NodeInfo, placement pack.Placement, victims []*Pod) *Assumption {
	a := &Assumption{Pod: pod, Node: n.Name, Victims: victims, inventory: n.Inventory, allocation: placement.Allocation}
	for i, use := range placement.Booked {
		if use != (share.Use{}) {
			a.booked = append(a.booked, share.Grant{UUID: n.Inventory.Cards[i].UUID, Use: use})
		}
	}
	return a
}

// Assume commits an assumption in place of the pod's hold, if it still fits. It ends the holds of
// lower priority that are in the way.
// This check is what keeps a card from being overbooked, and a quota from being passed, by a decision on an old snapshot.
func (l *Ledger) Assume(a *Assumption) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	latest, err := l.bindable(a.Pod, a.Node)
	if err != nil {
		return err
	}
	// A reservation for a version that has passed would never be ended by the watch.
	if a.Reserved && latest.Version != a.Pod.Version || !l.withinQuota(a) {
		return ErrStale
	}
	if n := l.node(a.Node); !a.fits(n, nil) {
		outranked := n.Outranked(a.Pod)
		if !a.fits(n, outranked) {
			return ErrStale
		}
		for _, pod := range outranked {
			l.forget(l.assumed[pod.UID])
		}
	}
	l.assume(a)
	return nil
}

func (l *Ledger) assume(a *Assumption) {
	if hold := l.assumed[a.Pod.UID]; hold != nil {
		l.forget(hold)
	}
	l.assumed[a.Pod.UID] = a
	if n := l.edit(a.Node); a.grows() {
		n.growing = append(n.growing, a)
	} else {
		n.Assumed = append(n.Assumed, a)
	}
	l.refreshNominee(a.Pod.UID)
}

func (a *Assumption) fits(n *NodeInfo, outranked []*Pod) bool {
	// Only a hold may count on room that victims still have.
	if n.Inventory != a.inventory || a.Reserved && len(a.Victims) > 0 {
		return false
	}
	absent := slices.Concat(a.Victims, outranked)
	cards := n.ViewFor(a.Pod, absent).Cards()
	return !a.besideSibling(n, absent) && !slices.ContainsFunc(a.booked, func(g share.Grant) bool {
		free := cards[cardIndex(cards, g.UUID)].Free()
		return g.MemoryMiB > free.MemoryMiB || g.ComputeMilli > free.ComputeMilli
	})
}

// Bindable returns the latest version of a pod, or why it cannot be bound to a node whatever room there is.
func (l *Ledger) Bindable(pod *Pod, node string) (*Pod, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.bindable(pod, node)
}

func (l *Ledger) bindable(pod *Pod, node string) (*Pod, error) {
	switch pod = l.latest(pod); {
	case pod != nil && pod.Bound() && pod.node == node:
		return nil, ErrBound
	case pod != nil && pod.Bound():
		return nil, fmt.Errorf("the pod is already bound to node %s", pod.node)
	case pod == nil || pod.Ended || pod.Terminating:
		return nil, errors.New("the pod has ended or was deleted")
	case pod.Constraints.Invalid != "":
		return nil, errors.New(pod.Constraints.Invalid)
	case l.assumed[pod.UID] != nil && l.assumed[pod.UID].Reserved:
		return nil, errors.New("the outcome of an earlier binding of the pod is not yet known")
	}
	return pod, nil
}

// Assumed returns a pod's hold or reservation, or nil.
func (l *Ledger) Assumed(uid types.UID) *Assumption {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.assumed[uid]
}

// Forget ends an assumption, if it still stands. For a reservation, the caller
// must know that its Binding was not stored and never will be.
func (l *Ledger) Forget(a *Assumption) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.assumed[a.Pod.UID] == a {
		l.forget(a)
	}
}

// ForgetHold ends a pod's hold, if it has one.
func (l *Ledger) ForgetHold(uid types.UID) {
	if a := l.Assumed(uid); a != nil && !a.Reserved {
		l.Forget(a)
	}
}

// ExpireHolds ends the holds whose time has passed.
func (l *Ledger) ExpireHolds(now time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, a := range l.assumed {
		if !a.Reserved && now.After(a.Expires) {
			l.forget(a)
		}
	}
}

func (l *Ledger) forget(a *Assumption) {
	delete(l.assumed, a.Pod.UID)
	n := l.markFreed(l.edit(a.Node))
	same := func(other *Assumption) bool { return other == a }
	n.Assumed, n.growing = slices.DeleteFunc(n.Assumed, same), slices.DeleteFunc(n.growing, same)
	l.refreshNominee(a.Pod.UID)
}

// refreshNominee makes the next snapshot recompute Nominees on the pod's nominated node, since they depend on its assumption.
func (l *Ledger) refreshNominee(uid types.UID) {
	if pod := l.pods[uid]; pod != nil && pod.location() != "" {
		l.edit(pod.location())
	}
}

// Annotations returns what goes in the Binding: the allocation record, and the plain annotations for the downward API.
func (a *Assumption) Annotations() (map[string]string, error) {
	if len(a.allocation.Containers) == 0 {
		return nil, nil
	}
	record, err := a.allocation.Encode()
	if err != nil {
		return nil, fmt.Errorf("recording the allocation: %w", err)
	}
	annotations := map[string]string{share.AllocationAnnotation: record}
	for _, container := range a.allocation.Containers {
		for _, names := range []share.DeviceNames{share.DeviceNamesUUID, share.DeviceNamesQualified} {
			annotations[names.Annotation(container.Name)] = names.List(container.Cards)
		}
		a.inventory.tellMemory(annotations, container.Name, container.Cards, a.Pod.Constraints.warnOnly)
	}
	return annotations, nil
}

// tellMemory adds the plain annotations that hold a container's memory limit.
func (inv *Inventory) tellMemory(annotations map[string]string, container string, grants []share.Grant, warnOnly bool) {
	limitMiB, fraction := int64(math.MaxInt64), "1"
	for _, g := range grants {
		limitMiB = min(limitMiB, g.MemoryMiB)
		visible := inv.memory[cardIndex(inv.Cards, g.UUID)]
		if visible.shareOnly && !warnOnly {
			visible.totalMiB = g.MemoryMiB
		}
		fraction = min(fraction, share.FrameworkFraction(g.MemoryMiB, visible.totalMiB))
	}
	annotations[share.MemoryMiBPrefix+container] = strconv.FormatInt(limitMiB, 10)
	annotations[share.MemoryFractionPrefix+container] = fraction
}
