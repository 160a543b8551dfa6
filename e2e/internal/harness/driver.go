package harness

import (
	"context"
	"errors"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuslice/gpuslice/e2e/internal/driver"
)

// Driver returns the controls of the node's simulated driver.
func Driver(t testing.TB) *driver.Client {
	t.Helper()
	gpus, err := driver.Dial(Cluster.HostPath(Cluster.DriverRoot()))
	Must(t, err)
	return gpus
}

// AwaitProcess returns the driver's own record of a process of the pod, once one
// meets the condition. The driver knows a pod by name alone, so processes from
// before the pod's creation are passed over.
func AwaitProcess(t testing.TB, pod *corev1.Pod, condition func(driver.Process) bool) (found driver.Process) {
	t.Helper()
	gpus := Driver(t)
	Eventually(t, "a process of "+pod.Name, func(context.Context) error {
		state, err := gpus.State()
		for _, card := range state.Cards {
			for _, found = range slices.Concat(card.Running, card.Ended) {
				if found.Host == pod.Name && found.Started.After(pod.CreationTimestamp.Time) && condition(found) {
					return nil
				}
			}
		}
		return errors.Join(errors.New("the driver has none such"), err)
	})
	return found
}
