package webhook

import (
	"context"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

// limitRangeCache reads LimitRanges from an informer. The zero value holds none.
type limitRangeCache struct {
	reader client.Reader
}

// watch starts the informer, and returns a function that reports whether it has its first list.
func (c *limitRangeCache) watch(ctx context.Context, informers cache.Cache) (synced func() bool, err error) {
	informer, err := informers.GetInformer(ctx, &corev1.LimitRange{})
	if err != nil {
		return nil, fmt.Errorf("watching LimitRanges: %w", err)
	}
	c.reader = informers
	return informer.HasSynced, nil
}

// in returns the items of a namespace's LimitRanges, in a fixed order. They must not be changed.
func (c *limitRangeCache) in(ctx context.Context, namespace string) ([]corev1.LimitRangeItem, error) {
	if c.reader == nil {
		return nil, nil
	}
	var list corev1.LimitRangeList
	if err := c.reader.List(ctx, &list, client.InNamespace(namespace), client.UnsafeDisableDeepCopy); err != nil {
		return nil, fmt.Errorf("listing LimitRanges: %w", err)
	}
	slices.SortFunc(list.Items, func(a, b corev1.LimitRange) int { return strings.Compare(a.Name, b.Name) })
	var items []corev1.LimitRangeItem
	for i := range list.Items {
		items = append(items, list.Items[i].Spec.Limits...)
	}
	return items, nil
}
