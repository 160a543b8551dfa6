package nodeagent

import (
	"context"
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/nodeagent/internal/enforcer"
	"github.com/gpuslice/gpuslice/nodeagent/internal/podstore"
)

// syncResize answers a resize that the extender has booked. Done lets the extender free the room that the pod gives
// back, so the write names the version of the pod that it answers, and fails if another size has been booked since.
func (n *notifier) syncResize(ctx context.Context, pod *podstore.Pod, cards enforcer.Snapshot) error {
	if pod.Allocation.Revision == 0 {
		return nil
	}
	object := &corev1.Pod{}
	err := n.cache.Get(ctx, client.ObjectKey{Namespace: pod.Namespace, Name: pod.Name}, object, client.UnsafeDisableDeepCopy)
	if err != nil || string(object.UID) != pod.UID {
		return client.IgnoreNotFound(err)
	}
	written := share.ResizeStatusOf(object)
	if booked, _ := share.AllocationOf(object.Annotations); !written.AwaitsAgent() || booked == nil || booked.Revision > pod.Allocation.Revision {
		return nil
	}
	next := share.ResizeStatus{Subject: written.Subject}
	// One reason is written once, however the use varies.
	if next.Reason, next.Detail = cards.Resize(pod); next.Reason == share.ResizeApplying || next.Reason == written.Reason {
		return nil
	} else if next.Reason == share.ResizeDone {
		next.Detail = describeTargets(pod.Allocation)
	}
	c := next.Condition()
	c.LastTransitionTime = metav1.Now()
	return n.setConditionAt(ctx, pod, object.ResourceVersion, c)
}

func describeTargets(a share.Allocation) string {
	var parts []string
	for _, c := range a.Containers {
		for _, g := range a.Targets(c.Name) {
			parts = append(parts, fmt.Sprintf("container %s has %d MiB and %g%% compute on card %s", c.Name, g.MemoryMiB, float64(g.ComputeMilli)/10, g.UUID))
		}
	}
	return strings.Join(parts, "; ")
}
