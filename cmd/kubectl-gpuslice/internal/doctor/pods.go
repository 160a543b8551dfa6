package doctor

import (
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/cmd/kubectl-gpuslice/internal/cluster"
)

// schedulerTimeout is how long a pod may wait before some scheduler should have looked at it.
const schedulerTimeout = 15 * time.Second

func checkPods(c state, found *findings) {
	unwatched := c.Unwatched()
	for i := range c.Pods {
		pod := &c.Pods[i]
		name := fmt.Sprintf("pod %s/%s", pod.Namespace, pod.Name)
		_, admitted := pod.Annotations[share.LimitsAnnotation]
		switch {
		case pod.DeletionTimestamp != nil, share.IsStandIn(pod):
		case !admitted && share.Requested(pod):
			found.fault(name+" asks for a share but missed the webhook, so it has no card and no limit",
				"create it again, in a namespace that is not in the chart's webhook.excludedNamespaces")
		case admitted && pod.Spec.NodeName != "" && len(cluster.Allocation(pod).Containers) == 0:
			found.fault(name+" was bound by something other than gpuslice's scheduler, so it has no card", "create it again, and leave its binding to gpuslice")
		case admitted && pod.Spec.NodeName != "" && unwatched(pod.Spec.NodeName) != "":
			found.fault(fmt.Sprintf("nobody watches the share of %s: %s", name, unwatched(pod.Spec.NodeName)),
				fmt.Sprintf("get the node's agent running, which needs the label %s=true; or drain the node", share.EnabledLabel))
		case cluster.HasCondition(pod, share.ConditionCardLost):
			found.fault(name+" cannot run: "+cluster.Condition(pod, share.ConditionCardLost).Message,
				"delete it, and it gets another card when it is created again; the extender does that by itself for a pod that has a controller")
		case (admitted || strings.HasPrefix(pod.Spec.SchedulerName, share.ProfilePack)) && isUnseenByScheduler(pod, c.Now):
			found.fault(fmt.Sprintf("no scheduler has looked at %s, which names %q", name, pod.Spec.SchedulerName),
				fmt.Sprintf("get that scheduler running, or create the pod again with schedulerName %s or %s", share.ProfilePack, share.ProfileSpread))
		}
	}
}

// isUnseenByScheduler relies on a scheduler, and on the API server for a gated pod, setting PodScheduled.
func isUnseenByScheduler(pod *corev1.Pod, now time.Time) bool {
	return pod.Spec.NodeName == "" && cluster.Condition(pod, corev1.PodScheduled) == nil && now.Sub(pod.CreationTimestamp.Time) > schedulerTimeout
}
