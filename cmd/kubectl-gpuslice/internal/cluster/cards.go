package cluster

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/retry"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpuslice/gpuslice/api/v1alpha1"
)

// EditGPUNode patches a GPUNode if edit changes it. It starts again if another writer comes between.
func (c *Client) EditGPUNode(ctx context.Context, name string, edit func(*v1alpha1.GPUNode) (changed bool, err error)) error {
	return retry.RetryOnConflict(retry.DefaultRetry, func() error {
		var node v1alpha1.GPUNode
		if err := c.client.Get(ctx, client.ObjectKey{Name: name}, &node); meta.IsNoMatchError(err) {
			return ErrNotInstalled
		} else if err != nil {
			return err
		}
		patch := client.MergeFromWithOptions(node.DeepCopy(), client.MergeFromWithOptimisticLock{})
		if changed, err := edit(&node); !changed || err != nil {
			return err
		}
		return c.client.Patch(ctx, &node, patch)
	})
}

// PodsOn lists a node's pods.
func (c *Client) PodsOn(ctx context.Context, node string) ([]corev1.Pod, error) {
	var pods corev1.PodList
	err := c.client.List(ctx, &pods, client.MatchingFields{"spec.nodeName": node})
	return pods.Items, err
}

// Evict asks once to evict a pod, and no later pod of its name. A negative grace period leaves the pod its own.
func (c *Client) Evict(ctx context.Context, pod *corev1.Pod, graceSeconds int64) error {
	options := &metav1.DeleteOptions{Preconditions: metav1.NewUIDPreconditions(string(pod.UID))}
	if graceSeconds >= 0 {
		options.GracePeriodSeconds = &graceSeconds
	}
	eviction := &policyv1.Eviction{ObjectMeta: metav1.ObjectMeta{Namespace: pod.Namespace, Name: pod.Name}, DeleteOptions: options}
	// The client would otherwise wait out a disruption budget's Retry-After, while the other pods wait too.
	return c.clientset.PolicyV1().RESTClient().Post().MaxRetries(0).AbsPath("/api/v1").
		Namespace(pod.Namespace).Resource("pods").Name(pod.Name).SubResource("eviction").Body(eviction).Do(ctx).Error()
}
