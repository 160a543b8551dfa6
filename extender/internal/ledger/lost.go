package ledger

import (
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuslice/gpuslice/api/share"
)

// cardLostAt returns when the agent found a pod's card lost, in Unix seconds. It returns zero
// if it has not, and for a pod that no controller would replace.
func cardLostAt(pod *corev1.Pod) int64 {
	for _, c := range pod.Status.Conditions {
		if c.Type == share.ConditionCardLost && c.Status == corev1.ConditionTrue && !c.LastTransitionTime.IsZero() && metav1.GetControllerOfNoCopy(pod) != nil {
			return c.LastTransitionTime.Unix()
		}
	}
	return 0
}

// Stranded returns the pods that a controller would replace, and whose card was lost by the given time. The
// GPUNode must bear the pod's condition out: one of the pod's cards is unhealthy there, or is not listed.
func (n *NodeInfo) Stranded(by time.Time) (pods []*Pod) {
	if n.Inventory == nil {
		return nil
	}
	unusable := func(g share.Grant) bool { return !slices.Contains(n.Inventory.healthy, g.UUID) }
	for _, pod := range n.Pods {
		if pod.cardLostAt != 0 && pod.cardLostAt <= by.Unix() && !pod.Terminating && slices.ContainsFunc(pod.Booked, unusable) {
			pods = append(pods, pod)
		}
	}
	return pods
}
