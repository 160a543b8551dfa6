package karpenter

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/wait"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpuslice/gpuslice/e2e/internal/harness"
	"github.com/gpuslice/gpuslice/e2e/internal/sandbox"
)

const (
	oneCard, fourCards = "g4dn.xlarge", "g4dn.12xlarge"
	t4MiB              = 14910
	nodePoolLabel      = "karpenter.sh/nodepool"
	// driverTime is how long a node is Ready before it has cards. It spans one of Karpenter's rounds.
	driverTime = 12 * time.Second
)

var cardsOf = map[string]int{oneCard: 1, fourCards: 4}

// machines does what the kubelets and agents of Karpenter's nodes would, and remembers every node.
type machines struct {
	mu     sync.Mutex
	byPool map[string]sets.Set[string]
	booted sets.Set[string]
}

var cloud = &machines{byPool: map[string]sets.Set[string]{}, booted: sets.New[string]()}

// bought counts the nodes that a pool has ever had.
func (m *machines) bought(pool string) int {
	m.mu.Lock()
	defer m.mu.Unlock()
	return len(m.byPool[pool])
}

func (m *machines) run(ctx context.Context) {
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		var nodes corev1.NodeList
		var pods corev1.PodList
		err := errors.Join(harness.Cluster.Client.List(ctx, &nodes, client.HasLabels{nodePoolLabel}), harness.Cluster.Client.List(ctx, &pods))
		for i := range nodes.Items {
			err = errors.Join(err, m.boot(ctx, &nodes.Items[i]))
		}
		for i := range pods.Items {
			if pod := &pods.Items[i]; pod.DeletionTimestamp != nil && m.booted.Has(pod.Spec.NodeName) {
				err = errors.Join(err, harness.DeletePod(ctx, pod))
			}
		}
		if err != nil {
			fmt.Fprintln(os.Stderr, "simulating machines:", err)
		}
	}, time.Second)
}

func (m *machines) boot(ctx context.Context, node *corev1.Node) error {
	m.mu.Lock()
	pool := node.Labels[nodePoolLabel]
	m.byPool[pool] = m.byPool[pool].Union(sets.New(node.Name))
	m.mu.Unlock()

	if len(node.Status.Conditions) == 0 {
		before := node.DeepCopy()
		node.Status.Conditions = []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue, LastTransitionTime: metav1.Now()}}
		return harness.Cluster.Client.Status().Patch(ctx, node, client.MergeFrom(before))
	}
	if m.booted.Has(node.Name) || time.Since(node.CreationTimestamp.Time) < driverTime {
		return nil
	}
	m.booted.Insert(node.Name)
	return harness.Cluster.AddCards(ctx, node, sandbox.Cards(node.Name, cardsOf[node.Labels[corev1.LabelInstanceTypeStable]], "Tesla T4", t4MiB))
}
