package extender

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/tools/pager"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/extender/internal/ledger"
)

// writers is the number of pods that are patched at once.
const writers = 16

// errNothingWaits means that there was no pod to write to, and so no way to tell that the watch is up to date.
var errNothingWaits = errors.New("no share pod is waiting to be bound")

// podPatch is a strategic merge patch of a pod's status subresource. A
// scheduler may write that already, and webhooks on pods don't stand in its way.
type podPatch struct {
	Metadata struct {
		// UID and ResourceVersion are preconditions.
		UID             types.UID         `json:"uid,omitempty"`
		ResourceVersion string            `json:"resourceVersion,omitempty"`
		Annotations     map[string]string `json:"annotations,omitempty"`
	} `json:"metadata"`
	Status struct {
		NominatedNodeName *string               `json:"nominatedNodeName,omitempty"`
		Conditions        []corev1.PodCondition `json:"conditions,omitempty"`
	} `json:"status,omitzero"`
}

// touch returns the least patch that makes a new version of a pod.
func touch() podPatch {
	var patch podPatch
	patch.Metadata.Annotations = map[string]string{share.WokenAnnotation: time.Now().UTC().Format(time.RFC3339Nano)}
	return patch
}

func (s *server) patch(ctx context.Context, pod types.NamespacedName, patch podPatch) (*corev1.Pod, error) {
	body, err := json.Marshal(patch)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, writeTimeout)
	defer cancel()
	patched, err := s.client.CoreV1().Pods(pod.Namespace).Patch(ctx, pod.Name, types.StrategicMergePatchType, body, metav1.PatchOptions{}, "status")
	if err != nil {
		return nil, fmt.Errorf("patching the status of pod %s: %w", pod, err)
	}
	return patched, nil
}

// fence makes a new version of each share pod that an earlier extender may be
// binding, and waits for the watch to show the last of them. See baton.
func (s *server) fence(ctx context.Context) error {
	waiting, err := s.bindablePods(ctx)
	if err != nil {
		return fmt.Errorf("listing the pods that wait: %w", err)
	}
	var mu sync.Mutex
	var last ledger.Version
	group, groupCtx := errgroup.WithContext(ctx)
	group.SetLimit(writers)
	for _, name := range waiting {
		group.Go(func() error {
			pod, err := s.patch(groupCtx, name, touch())
			if apierrors.IsNotFound(err) {
				return nil
			}
			if err != nil {
				return err
			}
			// The watch shows nothing of a pod that has ended.
			if pod.Status.Phase != corev1.PodSucceeded && pod.Status.Phase != corev1.PodFailed {
				mu.Lock()
				defer mu.Unlock()
				last = max(last, ledger.ParseVersion(pod.ResourceVersion))
			}
			return nil
		})
	}
	if err := group.Wait(); err != nil {
		return err
	}
	if last == 0 {
		return errNothingWaits
	}
	return await(ctx, func() bool { return s.books.Position() >= last })
}

func (s *server) bindablePods(ctx context.Context) (names []types.NamespacedName, err error) {
	pods := pager.New(func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
		return s.client.CoreV1().Pods(metav1.NamespaceAll).List(ctx, options)
	})
	pods.PageBufferSize = 1
	err = pods.EachListItem(ctx, metav1.ListOptions{FieldSelector: "spec.nodeName=," + livePods}, func(item runtime.Object) error {
		pod := item.(*corev1.Pod)
		if metav1.HasAnnotation(pod.ObjectMeta, share.LimitsAnnotation) && len(pod.Spec.SchedulingGates) == 0 {
			names = append(names, types.NamespacedName{Namespace: pod.Namespace, Name: pod.Name})
		}
		return nil
	})
	return names, err
}

// await waits for something that a watch brings about.
func await(ctx context.Context, happened func() bool) error {
	return wait.PollUntilContextCancel(ctx, 5*time.Millisecond, true, func(context.Context) (bool, error) {
		return happened(), nil
	})
}
