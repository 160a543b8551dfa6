package share

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
)

// Requested reports whether a pod asks for a share by gpuslice's annotations or
// resources, even in a form that cannot be read. Zero asks for none. A stored pod
// that does so and has no Limits has missed the webhook.
func Requested(pod *corev1.Pod) bool {
	annotated, err := Request{
		GPU:     pod.Annotations[GPUAnnotation],
		Memory:  pod.Annotations[string(ResourceMemory)],
		Compute: pod.Annotations[string(ResourceCompute)],
		Cards:   pod.Annotations[string(ResourceCards)],
	}.Share()
	return err != nil || annotated.Cards > 0 ||
		slices.ContainsFunc(pod.Spec.InitContainers, hasShareResource) || slices.ContainsFunc(pod.Spec.Containers, hasShareResource)
}

func hasShareResource(c corev1.Container) bool {
	_, limited := firstPresent(c.Resources.Limits, ResourceNames()...)
	_, requested := firstPresent(c.Resources.Requests, ResourceNames()...)
	return limited || requested
}

// DevicePluginResource returns a resource in the list by which NVIDIA's device
// plugin hands out cards, whole or time-sliced. A node that advertises one, or
// runs a container that holds one, could give a card out twice.
func DevicePluginResource(list corev1.ResourceList) (name corev1.ResourceName, found bool) {
	return firstPresent(list, ResourceNVIDIA, ResourceNVIDIA+".shared")
}

func firstPresent(list corev1.ResourceList, names ...corev1.ResourceName) (corev1.ResourceName, bool) {
	for _, name := range names {
		if amount := list[name]; !amount.IsZero() {
			return name, true
		}
	}
	return "", false
}
