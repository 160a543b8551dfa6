package ledger

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/extender/internal/pack"
)

// Resize is what the ledger keeps of a bound pod's resize, until that is finished.
type Resize struct {
	// Subject names what the pod asks for, and Status is the last answer, which may be about an earlier subject.
	Subject string
	Status  share.ResizeStatus
	// Since is when the subject was first answered, in Unix seconds, or the end of time if it has not been.
	Since int64
	// Unchecked marks a request that the webhook has not accepted.
	Unchecked  bool
	Limits     share.Limits
	Allocation share.Allocation
	// spec holds the containers' names and restart policies.
	spec corev1.PodSpec
}

// newResize returns nil for a pod that has no resize, or one that is finished.
func newResize(pod *corev1.Pod, limits *share.Limits, allocation *share.Allocation) *Resize {
	_, asks := pod.Annotations[share.ResizeAnnotation]
	status := share.ResizeStatusOf(pod)
	if limits == nil || pod.DeletionTimestamp != nil || !asks && status.Reason == "" && allocation.Revision == 0 {
		return nil
	}
	r := &Resize{Subject: share.ResizeSubject(pod.Annotations), Status: status, Since: math.MaxInt64, Limits: *limits, Allocation: *allocation}
	if status.Subject == r.Subject && status.Reason == share.ResizeDone && !allocation.Resizing() {
		return nil
	}
	if r.Unchecked = asks && (limits.Resize == nil || limits.Resize.Subject != r.Subject); !asks {
		r.Limits.Resize = nil
	}
	for _, c := range pod.Status.Conditions {
		if c.Type == share.ConditionResized && status.Subject == r.Subject {
			r.Since = c.LastTransitionTime.Unix()
		}
	}
	for _, c := range pod.Spec.InitContainers {
		r.spec.InitContainers = append(r.spec.InitContainers, corev1.Container{Name: c.Name, RestartPolicy: c.RestartPolicy})
	}
	for _, c := range pod.Spec.Containers {
		r.spec.Containers = append(r.spec.Containers, corev1.Container{Name: c.Name})
	}
	return r
}

// Resizing returns the pods whose resize is not finished: by priority, and then those that have waited longest.
func (l *Ledger) Resizing() []*Pod {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.SortedFunc(maps.Values(l.resizing), func(a, b *Pod) int {
		return cmp.Or(cmp.Compare(b.Priority, a.Priority), cmp.Compare(a.Resize.Since, b.Resize.Since), cmp.Compare(a.UID, b.UID))
	})
}

// NodeOf returns a bound pod's node.
func (s *Snapshot) NodeOf(pod *Pod) *NodeInfo { return s.Node(pod.node) }

// Card returns one of the node's cards, with nothing booked, or nil.
func (n *NodeInfo) Card(uuid string) *pack.Card {
	if i := cardIndex(n.installed(), uuid); i >= 0 && n.Inventory.Cards[i].UsableMiB > 0 {
		return &n.Inventory.Cards[i]
	}
	return nil
}

// NewGrowth returns the reservation that a pod needs before it is given another allocation, or nil if that
// takes no more of any card. Its booking is all that the pod holds until the watch shows the outcome.
func NewGrowth(pod *Pod, next share.Allocation) *Assumption {
	a, booked := &Assumption{Pod: pod, Node: pod.node, Reserved: true, booked: slices.Clone(pod.Booked)}, next.Booked(&pod.Resize.spec)
	for i, g := range a.booked {
		a.booked[i].Use = g.Max(booked[g.UUID])
	}
	if slices.Equal(a.booked, pod.Booked) {
		return nil
	}
	return a
}

// grows marks the reservation of a bound pod.
func (a *Assumption) grows() bool { return a.Pod.Bound() }

// growth returns what such a reservation adds to its pod's booking.
func (a *Assumption) growth() []share.Grant {
	more := slices.Clone(a.booked)
	for i, g := range more {
		if j := slices.IndexFunc(a.Pod.Booked, func(had share.Grant) bool { return had.UUID == g.UUID }); j >= 0 {
			more[i].MemoryMiB -= a.Pod.Booked[j].MemoryMiB
			more[i].ComputeMilli -= a.Pod.Booked[j].ComputeMilli
		}
	}
	return more
}

// Shortfall says why a growth fits neither in a view of its node nor within some limits, as the
// reason and the detail of a share.ResizeStatus. The reason is empty if it fits. Other namespaces' pods go unnamed.
func (a *Assumption) Shortfall(n *NodeInfo, view *pack.Node, limits []pack.Limit) (reason, detail string) {
	// A card's size in a quota is the larger of two parts, so it is not the size of the growth that counts.
	more := Account{booked: map[string]pack.Cards{}}
	more.assume(n, a)
	for _, limit := range limits {
		if need := more.Booked(limit.Model); need > 0 && need > limit.Left() {
			return share.ResizeWaitingForQuota, pack.Excess{Limit: limit, Need: need}.String() + " more"
		}
	}
	for _, g := range a.growth() {
		i := cardIndex(view.Cards(), g.UUID)
		if g.Use == (share.Use{}) {
			continue
		} else if i < 0 {
			return share.ResizeWaitingForRoom, fmt.Sprintf("node %s does not report card %s", n.Name, g.UUID)
		}
		switch card := &view.Cards()[i]; {
		case card.Withheld != "":
			return share.ResizeWaitingForRoom, fmt.Sprintf("card %s is %s", g.UUID, card.Withheld)
		case g.MemoryMiB > card.Free().MemoryMiB:
			return share.ResizeWaitingForRoom, fmt.Sprintf("it needs %d MiB more of card %s, which has %d MiB free", g.MemoryMiB, g.UUID, card.Free().MemoryMiB)
		case g.ComputeMilli > card.Free().ComputeMilli:
			return share.ResizeWaitingForRoom, fmt.Sprintf("it needs %g%% more of the compute of card %s, which has %g%% free",
				float64(g.ComputeMilli)/10, g.UUID, float64(card.Free().ComputeMilli)/10)
		}
	}
	return "", ""
}

// AssumeGrowth is Assume for a growth. Like a Binding, the write that follows must name the pod's version.
func (l *Ledger) AssumeGrowth(a *Assumption) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if seen := l.pods[a.Pod.UID]; seen == nil || seen.Version != a.Pod.Version || l.assumed[a.Pod.UID] != nil {
		return ErrStale
	}
	s := l.snapshot()
	if reason, _ := a.Shortfall(s.Node(a.Node), s.Node(a.Node).View, s.Limits(a.Pod.Namespace, nil)); reason != "" {
		return ErrStale
	}
	l.assume(a)
	return nil
}

// ResizeAnnotations returns a resized pod's record, and what its containers are told when they next start. That is
// never more than they may use at that time: the smaller of two sizes, until the agent has applied the new one.
func (n *NodeInfo) ResizeAnnotations(pod *Pod, before, next share.Allocation) (map[string]string, error) {
	record, err := next.Encode()
	if err != nil {
		return nil, fmt.Errorf("recording the allocation: %w", err)
	}
	annotations := map[string]string{share.AllocationAnnotation: record}
	for _, c := range next.Containers {
		told := slices.Clone(next.Targets(c.Name))
		for i, g := range before.Grants(c.Name) {
			told[i].MemoryMiB = min(told[i].MemoryMiB, g.MemoryMiB)
		}
		if !slices.ContainsFunc(told, func(g share.Grant) bool { return n.Card(g.UUID) == nil }) {
			n.Inventory.tellMemory(annotations, c.Name, told, pod.Resize.Limits.Enforcement.Memory == v1alpha1.MemoryWarn)
		}
	}
	return annotations, nil
}
