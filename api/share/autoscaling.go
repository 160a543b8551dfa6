package share

import corev1 "k8s.io/api/core/v1"

const (
	// StandInLabel marks a pod that asks autoscalers for a node on behalf of a waiting share pod,
	// whose UID is the value. A stand-in never runs, and holds no share.
	StandInLabel = "gpuslice.dev/stand-in-for"
	// ConditionScaleUp tells a waiting pod whether a node is asked for on its behalf, and if not, why.
	ConditionScaleUp corev1.PodConditionType = "gpuslice.dev/ScaleUp"
)

// IsStandIn reports whether a pod is a stand-in. One that has a node only claims to be.
func IsStandIn(pod *corev1.Pod) bool {
	return pod.Labels[StandInLabel] != "" && pod.Spec.NodeName == ""
}
