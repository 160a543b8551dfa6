package survey

import (
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/api/v1alpha1"
)

// Card is a card with what is booked on it.
type Card struct {
	v1alpha1.Card
	Node string
	// Withheld says why the card takes no new share. It is empty if it does.
	Withheld string
	Booked   share.Use
	Pods     int
}

// Free returns what a new share could have of the card.
func (c Card) Free() share.Use {
	return share.Use{
		MemoryMiB:    max(0, c.UsableMemoryMiB-c.ForeignMemoryMiB-c.Booked.MemoryMiB),
		ComputeMilli: max(0, share.WholeCompute-c.Booked.ComputeMilli),
	}
}

// Cards adds up the pods' allocations, by node and index.
func (s *Snapshot) Cards() []Card {
	type key struct{ node, uuid string }
	booked, pods := map[key]share.Use{}, map[key]int{}
	for i := range s.Pods {
		pod := &s.Pods[i]
		for uuid, use := range Allocation(pod).Booked(&pod.Spec) {
			k := key{pod.Spec.NodeName, uuid}
			booked[k] = booked[k].Plus(use)
			pods[k]++
		}
	}
	var cards []Card
	for i := range s.GPUNodes {
		node := &s.GPUNodes[i]
		for _, card := range node.Status.Cards {
			k := key{node.Name, card.UUID}
			cards = append(cards, Card{Card: card, Node: node.Name, Withheld: withheld(node, card), Booked: booked[k], Pods: pods[k]})
		}
	}
	return cards
}

func withheld(node *v1alpha1.GPUNode, card v1alpha1.Card) string {
	switch {
	case card.State != v1alpha1.CardReady:
		return string(card.State)
	case slices.Contains(node.Spec.CordonedCards, card.UUID):
		return "Cordoned"
	case !meta.IsStatusConditionTrue(node.Status.Conditions, v1alpha1.GPUNodeReady):
		return "NodeNotReady"
	}
	return ""
}

// Allocation returns a pod's allocation, which is empty if it has none that can be read.
func Allocation(pod *corev1.Pod) share.Allocation {
	allocation, err := share.AllocationOf(pod.Annotations)
	if allocation == nil || err != nil {
		return share.Allocation{}
	}
	return *allocation
}

// AsksForShare reports whether a pod, as it is stored, has gpuslice's annotations or resources.
func AsksForShare(pod *corev1.Pod) bool {
	if gpu, asked := pod.Annotations[share.GPUAnnotation]; asked && !isZero(gpu) {
		return true
	}
	containers := slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers)
	for _, name := range share.ResourceNames() {
		if amount, asked := pod.Annotations[string(name)]; asked && !isZero(amount) {
			return true
		}
		if slices.ContainsFunc(containers, func(c corev1.Container) bool { return !c.Resources.Limits.Name(name, "").IsZero() }) {
			return true
		}
	}
	return false
}

// isZero reports whether an amount such as "0", "0.0%" or "0/4" is zero.
func isZero(amount string) bool {
	numerator, _, _ := strings.Cut(amount, "/")
	return strings.Trim(numerator, "0.% ") == ""
}

// Condition returns a pod's condition of that type, or nil.
func Condition(pod *corev1.Pod, kind corev1.PodConditionType) *corev1.PodCondition {
	i := slices.IndexFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool { return c.Type == kind })
	if i < 0 {
		return nil
	}
	return &pod.Status.Conditions[i]
}
