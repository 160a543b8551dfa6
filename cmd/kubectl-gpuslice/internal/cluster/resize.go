package cluster

import (
	"context"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/retry"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpuslice/gpuslice/api/share"
)

const pollInterval = 250 * time.Millisecond

// Resize writes the sizes that change makes of a pod in its annotation, and returns the pod as it is then.
func (c *Client) Resize(ctx context.Context, namespace, name string, change func(*corev1.Pod) (share.Sizes, error)) (pod *corev1.Pod, err error) {
	err = retry.RetryOnConflict(retry.DefaultBackoff, func() error {
		pod = &corev1.Pod{}
		if err := c.client.Get(ctx, client.ObjectKey{Namespace: namespace, Name: name}, pod); err != nil {
			return err
		}
		sizes, err := change(pod)
		if err != nil {
			return err
		}
		patch := client.MergeFromWithOptions(pod.DeepCopy(), client.MergeFromWithOptimisticLock{})
		if delete(pod.Annotations, share.ResizeAnnotation); len(sizes) > 0 {
			metav1.SetMetaDataAnnotation(&pod.ObjectMeta, share.ResizeAnnotation, sizes.Encode())
		}
		return c.client.Patch(ctx, pod, patch)
	})
	return pod, err
}

// Await reads a pod again until it is ready or ctx ends, and returns the last that it has read.
func (c *Client) Await(ctx context.Context, pod *corev1.Pod, ready func(*corev1.Pod) bool) (*corev1.Pod, error) {
	for !ready(pod) {
		select {
		case <-ctx.Done():
		case <-time.After(pollInterval):
		}
		next := &corev1.Pod{}
		switch err := c.client.Get(ctx, client.ObjectKeyFromObject(pod), next); {
		case ctx.Err() != nil:
			return pod, nil
		case err != nil:
			return nil, err
		case next.UID != pod.UID:
			return nil, fmt.Errorf("pod %s was deleted, and another has its name", pod.Name)
		}
		pod = next
	}
	return pod, nil
}
