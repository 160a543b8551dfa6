package sandbox

import (
	"context"
	"fmt"
	"maps"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/api/v1alpha1"
)

// HollowNode is a node with no kubelet and no agent, for scheduling tests. Pods
// bind to it and stay Pending; delete them with a grace period of 0.
type HollowNode struct {
	Name   string
	Labels map[string]string
	Taints []corev1.Taint
	// Resources adds to, or overrides, 96 CPUs, 768Gi, 110 pods and the cards' totals.
	Resources corev1.ResourceList
	// Cards are published in a GPUNode, if there are any.
	Cards []v1alpha1.Card
}

// Cards returns n ready cards of one kind for the named node.
func Cards(node string, n int, model string, usableMiB int64) []v1alpha1.Card {
	cards := make([]v1alpha1.Card, n)
	for i := range cards {
		cards[i] = v1alpha1.Card{
			UUID: fmt.Sprintf("GPU-%s-%d", node, i), Index: int32(i), Model: model,
			TotalMemoryMiB: usableMiB + 450, UsableMemoryMiB: usableMiB, State: v1alpha1.CardReady,
			Levels: v1alpha1.Levels{Memory: v1alpha1.MemoryLevelWatchdog, Compute: v1alpha1.ComputeLevelThrottle},
		}
	}
	return cards
}

// AddNodes registers nodes that have no kubelet.
func (s *Sandbox) AddNodes(ctx context.Context, nodes ...HollowNode) error {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(16)
	for _, n := range nodes {
		group.Go(func() error { return s.addNode(ctx, n) })
	}
	return group.Wait()
}

func (s *Sandbox) addNode(ctx context.Context, n HollowNode) error {
	node := n.node()
	if err := s.Client.Create(ctx, node); err != nil || len(n.Cards) == 0 {
		return err
	}
	return s.addGPUNode(ctx, n)
}

// AddCards does for a node that has no agent what an agent would: it advertises the cards' totals, and publishes them.
func (s *Sandbox) AddCards(ctx context.Context, node *corev1.Node, cards []v1alpha1.Card) error {
	n, before := HollowNode{Name: node.Name, Cards: cards}, node.DeepCopy()
	maps.Copy(node.Status.Capacity, n.totals())
	maps.Copy(node.Status.Allocatable, n.totals())
	if err := s.Client.Status().Patch(ctx, node, client.MergeFrom(before)); err != nil {
		return err
	}
	return s.addGPUNode(ctx, n)
}

func (s *Sandbox) addGPUNode(ctx context.Context, n HollowNode) error {
	gpuNode := &v1alpha1.GPUNode{ObjectMeta: metav1.ObjectMeta{Name: n.Name}}
	if err := s.Client.Create(ctx, gpuNode); err != nil {
		return err
	}
	gpuNode.Status = v1alpha1.GPUNodeStatus{
		HandOver: v1alpha1.HandOverCDI, Cards: n.Cards,
		Conditions: []metav1.Condition{{Type: v1alpha1.GPUNodeReady, Status: metav1.ConditionTrue, Reason: "Hollow", LastTransitionTime: metav1.Now()}},
	}
	return s.Client.Status().Update(ctx, gpuNode)
}

func (n HollowNode) totals() corev1.ResourceList {
	var usableMiB int64
	for _, card := range n.Cards {
		usableMiB += card.UsableMemoryMiB
	}
	return share.NodeResources(len(n.Cards), usableMiB)
}

func (n HollowNode) node() *corev1.Node {
	labels := map[string]string{share.EnabledLabel: "true", corev1.LabelHostname: n.Name}
	maps.Copy(labels, n.Labels)
	resources := corev1.ResourceList{
		corev1.ResourceCPU:    resource.MustParse("96"),
		corev1.ResourceMemory: resource.MustParse("768Gi"),
		corev1.ResourcePods:   resource.MustParse("110"),
	}
	if len(n.Cards) > 0 {
		maps.Copy(resources, n.totals())
	}
	maps.Copy(resources, n.Resources)
	return &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: n.Name, Labels: labels},
		Spec:       corev1.NodeSpec{Taints: n.Taints},
		Status: corev1.NodeStatus{
			Capacity: resources, Allocatable: resources,
			Conditions:      []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}},
			RuntimeHandlers: []corev1.NodeRuntimeHandler{{Name: nvidiaRuntime}},
		},
	}
}
