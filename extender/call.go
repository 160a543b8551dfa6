package extender

import (
	"context"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/gpuslice/gpuslice/extender/internal/ledger"
)

// callInterval is long enough for the scheduler to fill most room by itself, with no write of ours.
const callInterval = 500 * time.Millisecond

// callPods makes the ledger's calls until ctx ends. A standby makes them too:
// after a restart nobody holds the baton until a pod is tried, and a pod is not
// tried until it is woken.
func (s *server) callPods(ctx context.Context) {
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		if s.synced() != nil {
			return
		}
		var group errgroup.Group
		group.SetLimit(writers)
		for _, call := range s.books.Calls() {
			group.Go(func() error {
				switch err := s.call(ctx, call); {
				case err == nil:
					s.metrics.calls.WithLabelValues(string(call.Kind)).Inc()
				case apierrors.IsNotFound(err):
				case apierrors.IsConflict(err):
					s.books.Retry(call)
				default:
					s.books.Retry(call)
					return fmt.Errorf("%s: %w", call.Kind, err)
				}
				return nil
			})
		}
		if err := group.Wait(); err != nil && ctx.Err() == nil {
			log.FromContext(ctx).Error(err, "Could not call a waiting pod, and will try again")
		}
	}, callInterval)
}

func (s *server) call(ctx context.Context, call ledger.Call) error {
	patch := touch()
	switch call.Kind {
	case ledger.Wake:
		patch.Metadata.ResourceVersion, patch.Status.NominatedNodeName = call.Pod.Version.String(), &call.Node
	case ledger.Withdraw:
		patch.Metadata.ResourceVersion, patch.Status.NominatedNodeName = call.Pod.Version.String(), ptr.To("")
	case ledger.Preempt:
		// The victims go first: the scheduler drops a nomination to a node where nobody is leaving.
		for _, victim := range call.Victims {
			if err := s.evict(ctx, victim, call); client.IgnoreNotFound(err) != nil {
				return err
			}
		}
		patch.Metadata.UID, patch.Status.NominatedNodeName = call.Pod.UID, &call.Node
	case ledger.Settle:
	}
	_, err := s.patch(ctx, call.Pod.NamespacedName, patch)
	return err
}

// evict removes a victim as the scheduler's preemption does, so that Jobs and
// the scheduler itself know it for that.
func (s *server) evict(ctx context.Context, victim ledger.Ref, call ledger.Call) error {
	// The preemptor may be another tenant's, so it goes by its UID.
	message := fmt.Sprintf("Preempted by pod %s on node %s, to make room on a card", call.Pod.UID, call.Node)
	now := metav1.Now()
	var patch podPatch
	patch.Metadata.UID = victim.UID
	patch.Status.Conditions = []corev1.PodCondition{{
		Type: corev1.DisruptionTarget, Status: corev1.ConditionTrue, LastTransitionTime: now,
		Reason: corev1.PodReasonPreemptionByScheduler, Message: message,
	}}
	if _, err := s.patch(ctx, victim.NamespacedName, patch); err != nil {
		return err
	}

	ctx, cancel := context.WithTimeout(ctx, writeTimeout)
	defer cancel()
	options := metav1.DeleteOptions{Preconditions: metav1.NewUIDPreconditions(string(victim.UID))}
	if err := s.client.CoreV1().Pods(victim.Namespace).Delete(ctx, victim.Name, options); err != nil {
		return fmt.Errorf("deleting pod %s: %w", victim.NamespacedName, err)
	}
	logger := log.FromContext(ctx).WithValues("victim", victim.String(), "pod", call.Pod.String(), "node", call.Node)
	logger.Info("Preempted a pod")
	if _, err := s.client.CoreV1().Events(victim.Namespace).Create(ctx, &corev1.Event{
		ObjectMeta:     metav1.ObjectMeta{GenerateName: "preempted-"},
		InvolvedObject: corev1.ObjectReference{APIVersion: "v1", Kind: "Pod", Namespace: victim.Namespace, Name: victim.Name, UID: victim.UID},
		Source:         corev1.EventSource{Component: "gpuslice-extender"},
		Type:           corev1.EventTypeNormal, Reason: "Preempted", Message: message,
		FirstTimestamp: now, LastTimestamp: now, Count: 1,
	}, metav1.CreateOptions{}); err != nil {
		logger.Error(err, "Could not record the preemption as an Event")
	}
	return nil
}
