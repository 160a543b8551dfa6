package podstore

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuslice/gpuslice/api/share"
)

// Pod is a share pod's records. It is not modified once it is in a Store, where a resize replaces it.
type Pod struct {
	UID        string           `json:"uid"`
	Namespace  string           `json:"namespace"`
	Name       string           `json:"name"`
	Limits     share.Limits     `json:"limits"`
	Allocation share.Allocation `json:"allocation"`
	// Defect says why the pod's records cannot be used. Both are then empty.
	Defect string `json:"defect,omitempty"`
}

// NewPod reads a pod's records. It returns nil for a pod that has no share.
func NewPod(uid, namespace, name string, annotations map[string]string) *Pod {
	if _, found := annotations[share.LimitsAnnotation]; !found {
		return nil
	}
	p := &Pod{UID: uid, Namespace: namespace, Name: name}
	limits, err := share.LimitsOf(annotations)
	var allocation *share.Allocation
	if err == nil {
		allocation, err = share.AllocationOf(annotations)
	}
	if err != nil {
		p.Defect = fmt.Sprintf("the node agent cannot read the %v; run one release of gpuslice throughout, and recreate the pod", err)
		return p
	}
	p.Limits = *limits
	if allocation != nil {
		p.Allocation = *allocation
	}
	return p
}

// HasShare reports whether the named container asked for a share.
func (p *Pod) HasShare(container string) bool {
	_, found := p.Limits.Share(container)
	return found
}

// Grant returns what the named container was given of a card, which may be nothing.
func (p *Pod) Grant(container, uuid string) share.Use {
	return useOf(p.Allocation.Grants(container), uuid)
}

func useOf(grants []share.Grant, uuid string) share.Use {
	for _, g := range grants {
		if g.UUID == uuid {
			return g.Use
		}
	}
	return share.Use{}
}

// largestOn returns the container that may hold the most memory on a card.
func (p *Pod) largestOn(uuid string) (name string) {
	for _, c := range p.Limits.Containers {
		if name == "" || p.Grant(c.Name, uuid).MemoryMiB > p.Grant(name, uuid).MemoryMiB {
			name = c.Name
		}
	}
	return name
}

// fromObject is NewPod for a pod whose spec is known. A pod that asks
// for a share and has no record from the webhook gets a Defect.
func fromObject(pod *corev1.Pod) *Pod {
	p := NewPod(string(pod.UID), pod.Namespace, pod.Name, pod.Annotations)
	if p == nil && share.Requested(pod) {
		return &Pod{UID: string(pod.UID), Namespace: pod.Namespace, Name: pod.Name,
			Defect: "it asks for a share, but the gpuslice webhook did not admit the pod; create it in a namespace that the webhook does not exclude"}
	}
	return p
}

// waiting returns the share containers that are not using the booking: init containers
// that are not running, and the app containers while one is.
func waiting(p *Pod, pod *corev1.Pod) (names []string) {
	initialising := false
	for _, c := range pod.Spec.InitContainers {
		if !p.HasShare(c.Name) || c.RestartPolicy != nil && *c.RestartPolicy == corev1.ContainerRestartPolicyAlways {
			continue
		}
		if slices.ContainsFunc(pod.Status.InitContainerStatuses, func(s corev1.ContainerStatus) bool {
			return s.Name == c.Name && s.State.Running != nil
		}) {
			initialising = true
		} else {
			names = append(names, c.Name)
		}
	}
	if initialising {
		for _, c := range pod.Spec.Containers {
			names = append(names, c.Name)
		}
	}
	return names
}
