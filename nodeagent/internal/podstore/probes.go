package podstore

import (
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
)

// probeTimeout returns the shortest timeout of the probes that may wait for a GPU process, or zero if there is none.
// An exec probe or a sidecar's probe may call that process. A TCP probe is answered by the kernel.
func probeTimeout(pod *corev1.Pod) (shortest time.Duration) {
	for _, c := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		for _, probe := range []*corev1.Probe{c.StartupProbe, c.LivenessProbe, c.ReadinessProbe} {
			if probe == nil || probe.TCPSocket != nil {
				continue
			}
			if timeout := time.Duration(max(probe.TimeoutSeconds, 1)) * time.Second; shortest == 0 || timeout < shortest {
				shortest = timeout
			}
		}
	}
	return shortest
}
