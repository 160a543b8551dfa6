package extender

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	corev1apply "k8s.io/client-go/applyconfigurations/core/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/util/retry"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/gpuslice/gpuslice/extender/internal/allocator"
	"github.com/gpuslice/gpuslice/extender/internal/autoscale"
	"github.com/gpuslice/gpuslice/extender/internal/ledger"
)

// batch holds writes that may be sent in any order.
type batch []batchedWrite

type batchedWrite struct {
	// name is the same in each round that repeats the write.
	name string
	send func(context.Context, *corev1.PodTemplate) error
}

func (b *batch) add(name string, send func(context.Context, *corev1.PodTemplate) error) {
	*b = append(*b, batchedWrite{name, send})
}

// send reports whether all of a batch was written. The next round plans again what was not.
func (a *autoscaler) send(ctx context.Context, writes batch) bool {
	if len(writes) == 0 {
		return true
	}
	template, err := a.template(ctx)
	if err != nil {
		return false
	}
	var group errgroup.Group
	var written atomic.Int64
	group.SetLimit(writers)
	for _, w := range writes {
		if a.retries.IsInBackOffSinceUpdate(w.name, time.Now()) {
			continue
		}
		group.Go(func() error {
			ctx, cancel := context.WithTimeout(ctx, requestTimeout)
			defer cancel()
			switch err := client.IgnoreNotFound(w.send(ctx, template)); {
			case err == nil:
				written.Add(1)
			case !apierrors.IsConflict(err):
				a.retries.Next(w.name, time.Now())
				return fmt.Errorf("%s: %w", w.name, err)
			}
			return nil
		})
	}
	if err := group.Wait(); err != nil && ctx.Err() == nil {
		log.FromContext(ctx).Error(err, "Could not write for the autoscalers, and will try again")
	}
	return written.Load() == int64(len(writes))
}

func (a *autoscaler) patch(b *batch, pod types.NamespacedName, patch *autoscale.PodPatch) {
	if patch != nil {
		b.add("patch pod "+pod.String(), func(ctx context.Context, _ *corev1.PodTemplate) error { return sendPodPatch(ctx, a.client, pod, patch) })
	}
}

func (a *autoscaler) tell(b *batch, v autoscale.Verdict, now time.Time) {
	a.patch(b, v.Pod.NamespacedName, v.Patch(now))
}

// keepStandIn tells a pod of its stand-in only once that exists.
func (a *autoscaler) keepStandIn(b *batch, v autoscale.Verdict, standIn *corev1.Pod, now time.Time) {
	if standIn != nil {
		a.patch(b, client.ObjectKeyFromObject(standIn), autoscale.AnnouncePatch(standIn))
		a.tell(b, v, now)
		return
	}
	b.add("create "+autoscale.StandInName(v.Pod.UID), func(ctx context.Context, template *corev1.PodTemplate) error {
		waiter, err := a.client.CoreV1().Pods(v.Pod.Namespace).Get(ctx, v.Pod.Name, metav1.GetOptions{})
		if err != nil || waiter.UID != v.Pod.UID || waiter.Spec.NodeName != "" {
			return err
		}
		_, err = a.client.CoreV1().Pods(a.namespace).Create(ctx, autoscale.NewStandIn(template, waiter), metav1.CreateOptions{})
		if apierrors.IsForbidden(err) || apierrors.IsInvalid(err) || apierrors.IsBadRequest(err) {
			v.Reason, v.Message = autoscale.ReasonStandInRefused, "No node is asked for, since the API server refuses the pod's stand-in: "+err.Error()
			return errors.Join(err, sendPodPatch(ctx, a.client, v.Pod.NamespacedName, v.Patch(now)))
		}
		return client.IgnoreAlreadyExists(err)
	})
}

func (a *autoscaler) deleteStandIn(ctx context.Context, pod *corev1.Pod) error {
	return a.client.CoreV1().Pods(pod.Namespace).Delete(ctx, pod.Name, metav1.DeleteOptions{})
}

func (a *autoscaler) withdraw(ctx context.Context, pod *ledger.Pod) error {
	err := patchStatus(ctx, a.client, bump(pod.NamespacedName).WithResourceVersion(pod.Version.String()).WithStatus(corev1apply.PodStatus().WithNominatedNodeName("")))
	if err == nil {
		a.metrics.writes.WithLabelValues(string(allocator.Withdraw)).Inc()
	}
	return err
}

func (a *autoscaler) editNodes(b *batch, names []string, edit func(*corev1.Node)) {
	for _, name := range names {
		b.add("patch node "+name, func(ctx context.Context, _ *corev1.PodTemplate) error { return editNode(ctx, a.client, name, edit) })
	}
}

// sendPodPatch does nothing if the patch is nil.
func sendPodPatch(ctx context.Context, api kubernetes.Interface, pod types.NamespacedName, patch *autoscale.PodPatch) error {
	body, err := json.Marshal(patch)
	if patch != nil && err == nil {
		_, err = api.CoreV1().Pods(pod.Namespace).Patch(ctx, pod.Name, types.StrategicMergePatchType, body, metav1.PatchOptions{}, "status")
	}
	return err
}

// editNode applies an edit to the latest version of a node, so that it overwrites nothing that it has not seen.
func editNode(ctx context.Context, api kubernetes.Interface, name string, edit func(*corev1.Node)) error {
	return retry.RetryOnConflict(retry.DefaultRetry, func() error {
		node, err := api.CoreV1().Nodes().Get(ctx, name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		edited := node.DeepCopy()
		if edit(edited); equality.Semantic.DeepEqual(node, edited) {
			return nil
		}
		patch, err := client.MergeFromWithOptions(node, client.MergeFromWithOptimisticLock{}).Data(edited)
		if err == nil {
			_, err = api.CoreV1().Nodes().Patch(ctx, name, types.MergePatchType, patch, metav1.PatchOptions{})
		}
		return err
	})
}
