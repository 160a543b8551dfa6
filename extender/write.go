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
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/extender/internal/allocator"
	"github.com/gpuslice/gpuslice/extender/internal/ledger"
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
		group.Go(func() error {
			switch err := s.writeNomination(ctx, n); {
			case err == nil:
				s.metrics.writes.WithLabelValues(string(n.Kind)).Inc()
			case !apierrors.IsNotFound(err):
				if s.allocator.Undo(n); !apierrors.IsConflict(err) {
					return fmt.Errorf("%s: %w", n.Kind, err)
				}
			}
			return nil
		})
	}
	if err := group.Wait(); err != nil && ctx.Err() == nil {
		log.FromContext(ctx).Error(err, "Could not nominate a node for a waiting pod, and will try again")
	}
}

func (s *server) writeNomination(ctx context.Context, n allocator.Nomination) error {
	patch := bump(n.Pod.NamespacedName).WithStatus(corev1apply.PodStatus().WithNominatedNodeName(n.Node))
	if n.Kind == allocator.Preempt {
		// The victims go first: the scheduler drops a nomination to a node where no pod is terminating.
		for _, victim := range n.Hold.Victims {
			if err := s.evict(ctx, victim, n); client.IgnoreNotFound(err) != nil {
				return err
			}
		}
		patch.WithUID(n.Pod.UID)
	} else {
		patch.WithResourceVersion(n.Pod.Version.String())
	}
	_, err := patchStatus(ctx, s.client, patch)
	return err
}

// evict removes a victim as the scheduler's preemption does, so that Jobs and the scheduler recognize it as preempted.
func (s *server) evict(ctx context.Context, victim *ledger.Pod, n allocator.Nomination) error {
	// The preemptor may be in another namespace, so the message gives only its UID.
	return s.disrupt(ctx, victim, disruption{
		conditionReason: corev1.PodReasonPreemptionByScheduler, eventType: corev1.EventTypeNormal, eventReason: "Preempted",
		message: fmt.Sprintf("Preempted by pod %s on node %s, to make room on a card", n.Pod.UID, n.Node),
	})
}

// disruption is why a pod is removed.
type disruption struct {
	conditionReason, eventType, eventReason, message string
	// version, if set, must still be the pod's.
	version string
}

// disrupt deletes a pod, after giving it the condition by which a Job knows that the pod did not fail by itself.
func (s *server) disrupt(ctx context.Context, pod *ledger.Pod, d disruption) error {
	now := metav1.Now()
	condition := corev1apply.PodCondition().WithType(corev1.DisruptionTarget).WithStatus(corev1.ConditionTrue).
		WithLastTransitionTime(now).WithReason(d.conditionReason).WithMessage(d.message)
	patch := corev1apply.Pod(pod.Name, pod.Namespace).WithUID(pod.UID).WithStatus(corev1apply.PodStatus().WithConditions(condition))
	if d.version != "" {
		patch.WithResourceVersion(d.version)
	}
	if _, err := patchStatus(ctx, s.client, patch); err != nil {
		return err
	}

	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	options := metav1.DeleteOptions{Preconditions: metav1.NewUIDPreconditions(string(pod.UID))}
	if err := s.client.CoreV1().Pods(pod.Namespace).Delete(ctx, pod.Name, options); err != nil {
		return fmt.Errorf("deleting pod %s: %w", pod.NamespacedName, err)
	}
	logger := log.FromContext(ctx).WithValues("pod", pod.String())
	logger.Info("Evicted a pod", "why", d.message)
	if _, err := s.client.CoreV1().Events(pod.Namespace).Create(ctx, &corev1.Event{
		ObjectMeta:     metav1.ObjectMeta{GenerateName: "evicted-"},
		InvolvedObject: corev1.ObjectReference{APIVersion: "v1", Kind: "Pod", Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID},
		Source:         corev1.EventSource{Component: "gpuslice-extender"},
		Type:           d.eventType, Reason: d.eventReason, Message: d.message,
		FirstTimestamp: now, LastTimestamp: now, Count: 1,
	}, metav1.CreateOptions{}); err != nil {
		logger.Error(err, "Could not record the eviction as an Event")
	}
	return nil
}

// bump returns the smallest patch that gives a pod a new resource version.
func bump(pod types.NamespacedName) *corev1apply.PodApplyConfiguration {
	now := time.Now().UTC().Format(time.RFC3339Nano)
	return corev1apply.Pod(pod.Name, pod.Namespace).WithAnnotations(map[string]string{share.WokenAnnotation: now})
}

// patchStatus sends a strategic merge patch, whose UID and resource version, if set, are preconditions.
// It uses the status subresource, which a scheduler may write already and webhooks on pods don't see.
func patchStatus(ctx context.Context, api kubernetes.Interface, patch *corev1apply.PodApplyConfiguration) (*corev1.Pod, error) {
	body, err := json.Marshal(patch)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	pod, err := api.CoreV1().Pods(*patch.Namespace).Patch(ctx, *patch.Name, types.StrategicMergePatchType, body, metav1.PatchOptions{}, "status")
	if err != nil {
		return nil, fmt.Errorf("patching the status of pod %s/%s: %w", *patch.Namespace, *patch.Name, err)
	}
	return pod, nil
}
