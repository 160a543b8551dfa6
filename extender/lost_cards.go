package extender

import (
	"context"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/wait"
	"sigs.k8s.io/controller-runtime/pkg/log"
)

// lostCardInterval is the time between two searches for pods whose card is lost.
const lostCardInterval = 5 * time.Second

// evictFromLostCards removes each pod whose card has been lost for the timeout, so that its controller makes one
// that gets another card. As on a dead node, no disruption budget is asked: the pod has been of no use since.
func (s *server) evictFromLostCards(ctx context.Context, timeout time.Duration) {
	if timeout == 0 {
		return
	}
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		for node := range s.ledger.Snapshot().Nodes {
			for _, pod := range node.Stranded(time.Now().Add(-timeout)) {
				// The version is a precondition, so a watch that lags cannot evict a pod whose card has returned.
				err := s.disrupt(ctx, pod, disruption{
					version: pod.Version.String(), conditionReason: "DeletionByGPUSlice", eventType: corev1.EventTypeWarning, eventReason: "GPUCardEviction",
					message: fmt.Sprintf("Evicted so that its replacement gets another card: its own on node %s has been lost for %v", node.Name, timeout),
				})
				if err != nil && !apierrors.IsNotFound(err) && !apierrors.IsConflict(err) && ctx.Err() == nil {
					log.FromContext(ctx).Error(err, "Could not evict a pod whose card is lost, and will try again")
				}
			}
		}
	}, lostCardInterval)
}
