package podstore

import (
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
)

func TestTheShortestProbeThatAPauseCouldFailCounts(t *testing.T) {
	tcp := &corev1.Probe{ProbeHandler: corev1.ProbeHandler{TCPSocket: &corev1.TCPSocketAction{}}, TimeoutSeconds: 1}
	within := func(seconds int32) *corev1.Probe { return &corev1.Probe{TimeoutSeconds: seconds} }
	for name, tc := range map[string]struct {
		main, sidecar corev1.Container
		want          time.Duration
	}{
		"none":        {},
		"TCP":         {main: corev1.Container{LivenessProbe: tcp}},
		"the default": {main: corev1.Container{ReadinessProbe: within(0)}, want: time.Second},
		"several":     {main: corev1.Container{StartupProbe: within(9), LivenessProbe: within(4), ReadinessProbe: tcp}, want: 4 * time.Second},
		"a sidecar's": {main: corev1.Container{LivenessProbe: within(9)}, sidecar: corev1.Container{StartupProbe: within(2)}, want: 2 * time.Second},
	} {
		pod := &corev1.Pod{Spec: corev1.PodSpec{Containers: []corev1.Container{tc.main}, InitContainers: []corev1.Container{tc.sidecar}}}
		if got := probeTimeout(pod); got != tc.want {
			t.Errorf("%s: got %v, want %v", name, got, tc.want)
		}
	}
}
