package cluster

import (
	"context"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpuslice/gpuslice/api/v1alpha1"
)

// DryRuns is what an audit of dry-run policies reads.
type DryRuns struct {
	Policies []v1alpha1.GPUPolicy
	// Pods includes those that have ended.
	Pods []metav1.PartialObjectMetadata
	// Controllers holds the controller of each ReplicaSet and Job that has one, by the UID of the latter.
	Controllers map[types.UID]metav1.OwnerReference
}

// DryRuns reads one namespace, or all if that is empty. It needs no more than the role view.
func (c *Client) DryRuns(ctx context.Context, namespace string) (*DryRuns, error) {
	var policies v1alpha1.GPUPolicyList
	if err := c.client.List(ctx, &policies, client.InNamespace(namespace)); meta.IsNoMatchError(err) {
		return nil, ErrNotInstalled
	} else if err != nil {
		return nil, err
	}
	d := &DryRuns{Policies: policies.Items, Controllers: map[types.UID]metav1.OwnerReference{}}
	for _, kind := range []schema.GroupVersionKind{appsv1.SchemeGroupVersion.WithKind("ReplicaSetList"), batchv1.SchemeGroupVersion.WithKind("JobList")} {
		// Without the right to list these, pods are grouped by their direct owner.
		err := c.eachMetadata(ctx, kind, namespace, func(object metav1.PartialObjectMetadata) {
			if owner := metav1.GetControllerOfNoCopy(&object); owner != nil {
				d.Controllers[object.UID] = *owner
			}
		})
		if err != nil && !apierrors.IsForbidden(err) {
			return nil, err
		}
	}
	return d, c.eachMetadata(ctx, corev1.SchemeGroupVersion.WithKind("PodList"), namespace, func(pod metav1.PartialObjectMetadata) {
		pod.ManagedFields = nil
		d.Pods = append(d.Pods, pod)
	})
}

func (c *Client) eachMetadata(ctx context.Context, list schema.GroupVersionKind, namespace string, visit func(metav1.PartialObjectMetadata)) error {
	for next := ""; ; {
		var page metav1.PartialObjectMetadataList
		page.SetGroupVersionKind(list)
		if err := c.client.List(ctx, &page, &client.ListOptions{Namespace: namespace, Limit: pageSize, Continue: next}); err != nil {
			return err
		}
		for _, object := range page.Items {
			visit(object)
		}
		if next = page.Continue; next == "" {
			return nil
		}
	}
}
