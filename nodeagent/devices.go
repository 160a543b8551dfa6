package nodeagent

import (
	"context"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/nodeagent/internal/cgroup"
	"github.com/gpuslice/gpuslice/nodeagent/internal/devicecheck"
	"github.com/gpuslice/gpuslice/nodeagent/internal/podstore"
)

func newDeviceChecker(o Options, cgroups *cgroup.Tree, report func(podstore.Incident)) *devicecheck.Checker {
	return &devicecheck.Checker{HandOver: v1alpha1.HandOver(o.handOver), Report: report, Root: func(containerID string, pid int) (string, error) {
		first, err := cgroups.FindFirst(containerID, pid)
		if err != nil {
			return "", err
		}
		defer first.Close()
		return fmt.Sprintf("/proc/%d/root", first.PID), nil
	}}
}

// checkDevices looks at the share containers that the kubelet reports as running, so it needs no NRI.
func (c *cluster) checkDevices(ctx context.Context, pods *podstore.Snapshot, checker *devicecheck.Checker) error {
	if !pods.Synced() {
		return nil
	}
	var list corev1.PodList
	err := c.cache.List(ctx, &list, client.UnsafeDisableDeepCopy)
	for i := range list.Items {
		pod, reported := pods.Pod(string(list.Items[i].UID)), &list.Items[i].Status
		if pod == nil {
			continue
		}
		for _, status := range slices.Concat(reported.InitContainerStatuses, reported.ContainerStatuses) {
			if _, id, found := strings.Cut(status.ContainerID, "://"); found && status.State.Running != nil && len(pod.Allocation.Grants(status.Name)) > 0 {
				checker.Check(podstore.Container{Pod: pod, ID: id, Name: status.Name}, 0)
			}
		}
	}
	return err
}
