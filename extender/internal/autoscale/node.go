package autoscale

import (
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuslice/gpuslice/extender/internal/ledger"
)

// Cluster Autoscaler leaves taints with these prefixes out of the templates that it makes from live nodes.
const (
	// startupTaint comes from a node's pool. While it lasts, autoscalers count the node as on its way.
	startupTaint = "startup-taint.cluster-autoscaler.kubernetes.io/gpuslice"
	// noCardsTaint shows autoscalers that a node's totals are of no use.
	noCardsTaint = "status-taint.cluster-autoscaler.kubernetes.io/gpuslice-no-cards"
)

// blockedAnnotation lists those of blockKeys that gpuslice has set on a node, and so may remove.
const blockedAnnotation = "gpuslice.dev/scale-down-blocked"

var (
	blockKeys   = []string{"cluster-autoscaler.kubernetes.io/scale-down-disabled", "karpenter.sh/do-not-disrupt"}
	drainTaints = []string{"ToBeDeletedByClusterAutoscaler", "karpenter.sh/disrupted"}
)

// NewNode is ledger.NewNode, with what autoscaling needs.
func NewNode(node *corev1.Node) *ledger.Node {
	n := ledger.NewNode(node)
	annotated := metav1.HasAnnotation(node.ObjectMeta, blockedAnnotation)
	n.Scaling = &ledger.NodeScaling{
		Created:      node.CreationTimestamp.Time,
		NoCardsTaint: hasTaint(node, noCardsTaint),
		Draining:     hasTaint(node, drainTaints...),
		Annotated:    annotated,
		Blocked:      annotated,
	}
	for _, key := range blockKeys {
		n.Scaling.Blocked = n.Scaling.Blocked && metav1.HasAnnotation(node.ObjectMeta, key)
		n.Scaling.Pinned = n.Scaling.Pinned || node.Annotations[key] == "true" && !slices.Contains(ownKeys(node), key)
	}
	if hasTaint(node, startupTaint) {
		started := node.DeepCopy()
		LiftTaints(started)
		n.Scaling.Started = ledger.NewNode(started)
	}
	return n
}

func hasTaint(node *corev1.Node, keys ...string) bool {
	return slices.ContainsFunc(node.Spec.Taints, func(t corev1.Taint) bool { return slices.Contains(keys, t.Key) })
}

func ownKeys(node *corev1.Node) []string {
	listed := strings.Split(node.Annotations[blockedAnnotation], ",")
	return slices.DeleteFunc(slices.Clone(blockKeys), func(key string) bool { return !slices.Contains(listed, key) })
}

// Block keeps both autoscalers from removing a node. An annotation that is there already stays its writer's.
func Block(node *corev1.Node) {
	own := ownKeys(node)
	for _, key := range blockKeys {
		if !metav1.HasAnnotation(node.ObjectMeta, key) {
			metav1.SetMetaDataAnnotation(&node.ObjectMeta, key, "true")
			own = append(own, key)
		}
	}
	slices.Sort(own)
	metav1.SetMetaDataAnnotation(&node.ObjectMeta, blockedAnnotation, strings.Join(slices.Compact(own), ","))
}

// Unblock removes what Block has set, unless somebody has changed it since.
func Unblock(node *corev1.Node) {
	for _, key := range ownKeys(node) {
		if node.Annotations[key] == "true" {
			delete(node.Annotations, key)
		}
	}
	delete(node.Annotations, blockedAnnotation)
}

// TaintNoCards marks a node that offers no card.
func TaintNoCards(node *corev1.Node) {
	if !hasTaint(node, noCardsTaint) {
		node.Spec.Taints = append(node.Spec.Taints, corev1.Taint{Key: noCardsTaint, Effect: corev1.TaintEffectNoSchedule})
	}
}

// LiftTaints removes the taints that say that a node offers no card.
func LiftTaints(node *corev1.Node) {
	node.Spec.Taints = slices.DeleteFunc(node.Spec.Taints, func(t corev1.Taint) bool { return t.Key == startupTaint || t.Key == noCardsTaint })
}
