package cluster

import (
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuslice/gpuslice/api/share"
)

// Allocation returns a pod's allocation, which is empty if it has none that can be read.
func Allocation(pod *corev1.Pod) share.Allocation {
	allocation, err := share.AllocationOf(pod.Annotations)
	if allocation == nil || err != nil {
		return share.Allocation{}
	}
	return *allocation
}

// Condition returns a pod's condition of that type, or nil.
func Condition(pod *corev1.Pod, kind corev1.PodConditionType) *corev1.PodCondition {
	i := slices.IndexFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool { return c.Type == kind })
	if i < 0 {
		return nil
	}
	return &pod.Status.Conditions[i]
}
