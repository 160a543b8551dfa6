package extender

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	corev1apply "k8s.io/client-go/applyconfigurations/core/v1"
	"k8s.io/client-go/kubernetes"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/extender/internal/allocator"
)

// nominateInterval is long enough for the scheduler to fill most room by itself, with no write of ours.
const nominateInterval = 500 * time.Millisecond

// nominate writes the nominations that are due. A standby does so too: after a restart
// nobody holds the Lease until a pod is tried, and a pod is not tried until it is woken.
func (s *server) nominate(ctx context.Context) {
	if s.synced() != nil {
		return
	}
	var group errgroup.Group
	group.SetLimit(writers)
	for _, n := range s.allocator.Nominate() {
		group.Go(func() error { return s.write(ctx, n) })
	}
	if err := group.Wait(); ctx.Err() == nil {
		logNomination(ctx, err)
	}
}

func logNomination(ctx context.Context, err error) {
	if err != nil {
		log.FromContext(ctx).Error(err, "Could not wake a waiting pod or preempt for it, and will try again")
	}
}

// write carries out a nomination, or takes it back.
func (s *server) write(ctx context.Context, n allocator.Nomination) (err error) {
	patch := bump(n.Pod.NamespacedName)
	if n.Node != "" || n.Kind == allocator.Withdraw {
		patch.WithStatus(corev1apply.PodStatus().WithNominatedNodeName(n.Node))
	}
	if n.Kind != allocator.Preempt {
		err = patchStatus(ctx, s.client, patch.WithResourceVersion(n.Pod.Version.String()))
	} else if err = s.evictAll(ctx, n.Hold); err == nil {
		// The scheduler may have dropped the nomination while no victim was terminating.
		err = patchStatus(ctx, s.client, patch.WithUID(n.Pod.UID))
	}
	switch {
	case err == nil:
		s.metrics.writes.WithLabelValues(string(n.Kind)).Inc()
	case apierrors.IsConflict(err):
		s.allocator.Undo(n)
	case !apierrors.IsNotFound(err):
		s.allocator.Postpone(n)
		return fmt.Errorf("%s: %w", n.Kind, err)
	}
	return nil
}

// bump returns the smallest patch that gives a pod a new resource version.
func bump(pod types.NamespacedName) *corev1apply.PodApplyConfiguration {
	return corev1apply.Pod(pod.Name, pod.Namespace).WithAnnotations(map[string]string{share.WokenAnnotation: timestamp()})
}

// bumpVersion gives a pod a new resource version, through a condition if its annotations are full.
func bumpVersion(ctx context.Context, api kubernetes.Interface, pod types.NamespacedName) error {
	if err := patchStatus(ctx, api, bump(pod)); !apierrors.IsInvalid(err) {
		return err
	}
	condition := corev1apply.PodCondition().WithType(share.WokenAnnotation).WithStatus(corev1.ConditionTrue).WithMessage(timestamp())
	return patchStatus(ctx, api, corev1apply.Pod(pod.Name, pod.Namespace).WithStatus(corev1apply.PodStatus().WithConditions(condition)))
}

func timestamp() string { return time.Now().UTC().Format(time.RFC3339Nano) }

// patchStatus sends a strategic merge patch, whose UID and resource version, if set, are preconditions.
// It uses the status subresource, which a scheduler may write already and webhooks on pods don't see.
func patchStatus(ctx context.Context, api kubernetes.Interface, patch *corev1apply.PodApplyConfiguration, dryRun ...string) error {
	body, err := json.Marshal(patch)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	_, err = api.CoreV1().Pods(*patch.Namespace).Patch(ctx, *patch.Name, types.StrategicMergePatchType, body, metav1.PatchOptions{DryRun: dryRun}, "status")
	if err != nil {
		return fmt.Errorf("patching the status of pod %s/%s: %w", *patch.Namespace, *patch.Name, err)
	}
	return nil
}
