package extender

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	corev1apply "k8s.io/client-go/applyconfigurations/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
	"k8s.io/utils/clock"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/extender/internal/heartbeat"
)

// agentMonitor does for silent agents what Kubernetes' node controller does for silent kubelets: it marks
// the GPUNode as not ready, which keeps new shares away, and tells the node's share pods. An agent that returns
// undoes both. Every replica runs one, and placement never waits for it.
type agentMonitor struct {
	*server
	gpuslice  rest.Interface
	namespace string
	leases    *heartbeat.Monitor
}

func (s *server) monitorAgents(ctx context.Context, gpuslice rest.Interface, namespace string) {
	m := agentMonitor{server: s, gpuslice: gpuslice, namespace: namespace, leases: heartbeat.NewMonitor(clock.RealClock{})}
	leases := cache.NewFilteredListWatchFromClient(s.client.CoordinationV1().RESTClient(), "leases", namespace,
		func(o *metav1.ListOptions) { o.LabelSelector = share.HeartbeatLabel })
	store := newStore(heartbeat.NewLease, m.leases.Set, m.leases.Delete, m.leases.Replace)
	go store.reflector(leases, "leases", &coordinationv1.Lease{}).RunWithContext(ctx)
	wait.UntilWithContext(ctx, m.readOverdue, time.Second)
}

func (m agentMonitor) readOverdue(ctx context.Context) {
	if m.synced() != nil {
		return
	}
	var group errgroup.Group
	group.SetLimit(writers)
	for _, overdue := range m.leases.Overdue() {
		group.Go(func() error {
			err := m.read(ctx, overdue)
			if err != nil {
				m.leases.Failed(overdue)
			}
			return client.IgnoreNotFound(err)
		})
	}
	if err := group.Wait(); err != nil && ctx.Err() == nil {
		log.FromContext(ctx).Error(err, "Could not check on a node agent, and will try again")
	}
}

func (m agentMonitor) read(ctx context.Context, overdue heartbeat.Lease) error {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	lease, err := m.client.CoordinationV1().Leases(m.namespace).Get(ctx, overdue.Name, metav1.GetOptions{})
	if err != nil || !m.leases.Read(heartbeat.NewLease(lease)) {
		return err
	}
	// The name decides, since an agent may write only the Lease that is named after its node.
	node := strings.TrimPrefix(lease.Name, share.HeartbeatPrefix)
	log.FromContext(ctx).Info("A node agent is silent", "node", node)
	if err := errors.Join(m.markSilent(ctx, node), m.tellPods(ctx, node)); err != nil {
		return fmt.Errorf("node %s: %w", node, err)
	}
	m.leases.Reported(overdue)
	return nil
}

func (m agentMonitor) markSilent(ctx context.Context, node string) error {
	patch, err := json.Marshal(v1alpha1.GPUNode{Status: v1alpha1.GPUNodeStatus{Conditions: []metav1.Condition{{
		Type: v1alpha1.GPUNodeReady, Status: metav1.ConditionUnknown, Reason: v1alpha1.ReasonAgentSilent, LastTransitionTime: metav1.Now(),
		Message: "The node agent has stopped renewing its Lease. Look at its DaemonSet's pod on this node, and at the node's label " + share.EnabledLabel,
	}}}})
	if err != nil {
		return err
	}
	return client.IgnoreNotFound(m.gpuslice.Patch(types.MergePatchType).Resource("gpunodes").Name(node).SubResource("status").Body(patch).Do(ctx).Error())
}

// tellPods writes where a pod's owner can look, who may have no right to read a GPUNode.
func (m agentMonitor) tellPods(ctx context.Context, node string) error {
	condition := corev1apply.PodCondition().WithType(share.ConditionWeakEnforcement).WithStatus(corev1.ConditionTrue).
		WithLastTransitionTime(metav1.Now()).WithReason(v1alpha1.ReasonAgentSilent).
		WithMessage("nobody watches the share: the agent of node " + node + " is silent, so no process is killed or paused for passing it")
	var errs []error
	for _, pod := range m.ledger.Snapshot().Node(node).Pods {
		if len(pod.Booked) > 0 {
			patch := corev1apply.Pod(pod.Name, pod.Namespace).WithUID(pod.UID).WithStatus(corev1apply.PodStatus().WithConditions(condition))
			err := patchStatus(ctx, m.client, patch)
			errs = append(errs, client.IgnoreNotFound(err))
		}
	}
	return errors.Join(errs...)
}
