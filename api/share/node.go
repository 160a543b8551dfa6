package share

import (
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
)

// sharesPerCard is how much of ResourceCards a node advertises for each card. A container
// requests one for each card that it shares, so the amount must never be what runs out.
const sharesPerCard = 1000

// NodeResources returns what a node advertises that has this many cards, with this much usable memory in all.
func NodeResources(cards int, usableMiB int64) corev1.ResourceList {
	return corev1.ResourceList{
		ResourceCards:   *resource.NewQuantity(int64(cards)*sharesPerCard, resource.DecimalSI),
		ResourceCompute: *resource.NewQuantity(int64(cards)*100, resource.DecimalSI),
		ResourceMemory:  *resource.NewQuantity(usableMiB*MiB, resource.BinarySI),
	}
}
