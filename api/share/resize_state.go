package share

import (
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
)

// The reasons of ConditionResized. The extender writes the condition, and hands it to the
// agent with ResizeApplying. The agent's writes name the version of the pod that it has seen.
const (
	// ResizeWaitingForRoom says that a card has too little free.
	ResizeWaitingForRoom = "WaitingForRoom"
	// ResizeWaitingForQuota says that a GPUQuota has too little left.
	ResizeWaitingForQuota = "WaitingForQuota"
	// ResizeInfeasible says that the pod can never have that size.
	ResizeInfeasible = "Infeasible"
	// ResizeApplying says that the new size is booked, and the agent has yet to apply it.
	ResizeApplying = "Applying"
	// ResizeInUse says that a container holds more memory than its new limit.
	ResizeInUse = "InUse"
	// ResizeError says that the driver or the gate has not taken the new limit. The agent keeps trying.
	ResizeError = "Error"
	// ResizeDone says that the new limits hold. It is the only reason for which the condition is true.
	ResizeDone = "Done"
)

// ResizeStatus is the content of ConditionResized. The zero value stands for no condition.
type ResizeStatus struct {
	// Subject is the ResizeSubject that is answered.
	Subject string `json:"subject"`
	Reason  string `json:"reason"`
	Detail  string `json:"detail"`
}

// ResizeStatusOf reads a pod's ConditionResized.
func ResizeStatusOf(pod *corev1.Pod) ResizeStatus {
	for _, c := range pod.Status.Conditions {
		if c.Type == ConditionResized {
			subject, detail, _ := strings.Cut(c.Message, ": ")
			return ResizeStatus{Subject: subject, Reason: c.Reason, Detail: detail}
		}
	}
	return ResizeStatus{}
}

// Condition returns the status as ConditionResized, with no time.
func (s ResizeStatus) Condition() corev1.PodCondition {
	c := corev1.PodCondition{Type: ConditionResized, Status: corev1.ConditionFalse, Reason: s.Reason, Message: s.Subject + ": " + s.Detail}
	if s.Reason == ResizeDone {
		c.Status = corev1.ConditionTrue
	}
	return c
}

// AwaitsAgent reports whether the next step is the agent's.
func (s ResizeStatus) AwaitsAgent() bool {
	return s.Reason == ResizeApplying || s.Reason == ResizeInUse || s.Reason == ResizeError
}

// Resizing reports whether the allocation has targets.
func (a Allocation) Resizing() bool {
	return slices.ContainsFunc(a.Containers, func(c ContainerAllocation) bool { return c.Target != nil })
}

// Targets returns the named container's grants as they are to be: its Target, or else its cards.
func (a Allocation) Targets(container string) []Grant {
	for _, c := range a.Containers {
		if c.Name == container && c.Target != nil {
			return c.Target
		}
	}
	return a.Grants(container)
}

// Toward returns the next revision, in which each container has a target, on its own
// cards and in their order. The cards grow to it at once, and shrink only in InForce.
func (a Allocation) Toward(targets map[string][]Grant) Allocation {
	return a.revised(func(c *ContainerAllocation) {
		c.Target = targets[c.Name]
		for i, g := range c.Target {
			c.Cards[i].Use = c.Cards[i].Max(g.Use)
		}
	})
}

// InForce returns the allocation that counts beside a status: once the agent has applied the targets, they replace the cards.
func (a Allocation) InForce(status ResizeStatus) Allocation {
	if !a.Resizing() || status.Reason != ResizeDone {
		return a
	}
	return a.revised(func(c *ContainerAllocation) { c.Cards, c.Target = a.Targets(c.Name), nil })
}

// Withdrawn returns the allocation without targets. It keeps all that is booked.
func (a Allocation) Withdrawn() Allocation {
	if !a.Resizing() {
		return a
	}
	return a.Toward(nil)
}

func (a Allocation) revised(change func(*ContainerAllocation)) Allocation {
	a.Revision, a.Containers = a.Revision+1, slices.Clone(a.Containers)
	for i := range a.Containers {
		a.Containers[i].Cards = slices.Clone(a.Containers[i].Cards)
		change(&a.Containers[i])
	}
	return a
}

// targetFits reports whether the Target, if any, lies on the container's cards and within what they book.
func (c ContainerAllocation) targetFits() bool {
	return c.Target == nil || slices.EqualFunc(c.Target, c.Cards, func(target, booked Grant) bool {
		return target.UUID == booked.UUID && target.MemoryMiB > 0 && target.ComputeMilli >= 0 && booked.Max(target.Use) == booked.Use
	})
}
