package ledger

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/extender/internal/pack"
)

// holdTime outlasts the scheduler's longest backoff, which a woken pod may have to sit out.
const holdTime = 15 * time.Second

// claim is a hold or a reservation. A pod has one at most.
type claim struct {
	pod    *Pod
	node   *node
	booked []share.Grant
	// expires applies to a hold.
	expires  time.Time
	reserved bool
	// doubted marks a reservation whose Binding got no clear answer.
	doubted bool
}

// Reservation is the right to send one Binding.
type Reservation struct {
	// Pod is the version that the Binding must name as its precondition.
	Pod Ref
	// Annotations go in the Binding.
	Annotations map[string]string
	claim       *claim
}

var (
	// ErrBound means that the pod is already bound to the node that was asked for.
	ErrBound = errors.New("the pod is already bound to this node")
	// ErrNoRoom means that the pod no longer fits on the node.
	ErrNoRoom = errors.New("the pod no longer fits")
)

// Pod returns what is known of a pod from the watch or from Choose, or nil.
func (l *Ledger) Pod(uid types.UID) *Pod {
	l.mu.Lock()
	defer l.mu.Unlock()
	if c := l.claims[uid]; c != nil {
		return l.newest(c.pod)
	}
	return l.pods[uid]
}

// Reserve picks the pod's cards on a node and keeps them from every other pod.
func (l *Ledger) Reserve(pod *Pod, nodeName string) (Reservation, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.liftHold(pod.UID)
	switch pod = l.newest(pod); {
	case pod.node == nodeName:
		return Reservation{}, ErrBound
	case pod.node != "":
		return Reservation{}, fmt.Errorf("the pod is already bound to node %s", pod.node)
	case l.gone(pod) || pod.ended || pod.leaving:
		return Reservation{}, errors.New("the pod has ended or was deleted")
	case pod.wish.fault != "":
		return Reservation{}, errors.New(pod.wish.fault)
	case l.claims[pod.UID] != nil:
		return Reservation{}, errors.New("the outcome of an earlier binding of the pod is not yet known")
	}

	n := l.page(nodeName)
	placement, refusal := l.placer(pod).Place(pod.demand, l.viewFor(pod, n))
	if refusal.Refused() {
		reason := n.closed()
		if reason == "" {
			reason = refusal.String()
		}
		return Reservation{}, fmt.Errorf("%w on node %s: %s", ErrNoRoom, nodeName, reason)
	}
	annotations, err := annotate(placement.Allocation, n.inventory, pod.wish.warns)
	if err != nil {
		return Reservation{}, err
	}
	c := l.enter(pod, n, placement)
	c.reserved = true
	return Reservation{Pod: pod.Ref, Annotations: annotations, claim: c}, nil
}

// Cancel ends a reservation whose Binding was never sent, or was refused before it could be stored.
func (l *Ledger) Cancel(r Reservation) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.claims[r.Pod.UID] == r.claim {
		l.release(r.claim)
	}
}

// Doubt marks a reservation whose Binding may yet be stored. It stays, and
// Calls asks for the change to the pod that decides the matter.
func (l *Ledger) Doubt(r Reservation) {
	l.mu.Lock()
	defer l.mu.Unlock()
	r.claim.doubted = true
}

// Settled reports whether a reservation has ended.
func (l *Ledger) Settled(r Reservation) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.claims[r.Pod.UID] != r.claim
}

// hold keeps the pod's place in a view of a node, unless it has a place or needs none.
func (l *Ledger) hold(pod *Pod, n *node, view *pack.Node) {
	if l.gone(pod) || l.newest(pod).node != "" || l.claims[pod.UID] != nil {
		return
	}
	if placement, refusal := l.placer(pod).Place(pod.demand, view); !refusal.Refused() {
		l.enter(pod, n, placement).expires = l.clock.Now().Add(holdTime)
	}
}

func (l *Ledger) liftHold(uid types.UID) {
	if c := l.claims[uid]; c != nil && !c.reserved {
		l.release(c)
	}
}

func (l *Ledger) enter(pod *Pod, n *node, placement pack.Placement) *claim {
	c := &claim{pod: pod, node: n}
	for i, use := range placement.Booked {
		if use != (share.Use{}) {
			c.booked = append(c.booked, share.Grant{UUID: n.inventory.cards[i].UUID, Use: use})
		}
	}
	l.nodes[n.name], l.claims[pod.UID] = n, c
	n.claims, n.view = append(n.claims, c), nil
	return c
}

func (l *Ledger) release(c *claim) {
	delete(l.claims, c.pod.UID)
	c.node.claims = slices.DeleteFunc(c.node.claims, func(other *claim) bool { return other == c })
	l.roomOn(c.node)
}

// annotate returns the allocation record and the plain annotations for the downward API.
func annotate(allocation share.Allocation, inv *Inventory, warns bool) (map[string]string, error) {
	if len(allocation.Containers) == 0 {
		return nil, nil
	}
	record, err := allocation.Encode()
	if err != nil {
		return nil, fmt.Errorf("recording the allocation: %w", err)
	}
	annotations := map[string]string{share.AllocationAnnotation: record}
	for _, container := range allocation.Containers {
		const whole = 10_000
		var uuids []string
		limitMiB, part := int64(math.MaxInt64), int64(whole)
		for _, g := range container.Cards {
			uuids, limitMiB = append(uuids, g.UUID), min(limitMiB, g.MemoryMiB)
			if card := inv.sights[inv.index(g.UUID)]; !card.trimmed || warns {
				part = min(part, g.MemoryMiB*whole/card.totalMiB)
			}
		}
		annotations[share.DevicesPrefix+container.Name] = strings.Join(uuids, ",")
		annotations[share.MemoryMiBPrefix+container.Name] = strconv.FormatInt(limitMiB, 10)
		annotations[share.MemoryFractionPrefix+container.Name] = strconv.FormatFloat(float64(part)/whole, 'f', -1, 64)
	}
	return annotations, nil
}
