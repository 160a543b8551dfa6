package extender

import (
	"context"
	"fmt"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1apply "k8s.io/client-go/applyconfigurations/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/gpuslice/gpuslice/extender/internal/ledger"
)

// evictAll evicts a hold's victims, unless the API server would refuse that for any of them.
func (s *server) evictAll(ctx context.Context, hold *ledger.Assumption) error {
	if err := s.dryRunEvictions(ctx, hold); err != nil {
		return err
	}
	return eachRunning(hold.Victims, func(victim *ledger.Pod) error {
		return client.IgnoreNotFound(s.disrupt(ctx, victim, preemption(hold)))
	})
}

// dryRunEvictions returns an error if a victim cannot be evicted, which would leave the
// others evicted for nothing. The next choice of victims spares that one.
func (s *server) dryRunEvictions(ctx context.Context, hold *ledger.Assumption) error {
	return eachRunning(hold.Victims, func(victim *ledger.Pod) error {
		err := client.IgnoreNotFound(s.remove(ctx, victim, preemption(hold), metav1.DryRunAll))
		if err != nil {
			log.FromContext(ctx).Error(err, "A pod cannot be preempted", "victim", victim.String())
			s.allocator.Spare(victim)
		}
		return err
	})
}

func eachRunning(victims []*ledger.Pod, do func(*ledger.Pod) error) error {
	var group errgroup.Group
	group.SetLimit(writers)
	for _, victim := range victims {
		if !victim.Terminating {
			group.Go(func() error { return do(victim) })
		}
	}
	return group.Wait()
}

// preemption is the scheduler's own, so that Jobs and the scheduler recognize the victim as preempted.
func preemption(hold *ledger.Assumption) disruption {
	// The preemptor may be in another namespace, so the message gives only its UID.
	return disruption{
		conditionReason: corev1.PodReasonPreemptionByScheduler, eventType: corev1.EventTypeNormal, eventReason: "Preempted",
		message: fmt.Sprintf("Preempted by pod %s on node %s, to make room on a card", hold.Pod.UID, hold.Node),
	}
}

// disruption is why a pod is removed.
type disruption struct {
	conditionReason, eventType, eventReason, message string
	// version, if set, must still be the pod's.
	version string
}

// disrupt removes a pod, and records that as an Event.
func (s *server) disrupt(ctx context.Context, pod *ledger.Pod, d disruption) error {
	if err := s.remove(ctx, pod, d); err != nil {
		return err
	}
	logger := log.FromContext(ctx).WithValues("pod", pod.String())
	logger.Info("Evicted a pod", "why", d.message)
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	now := metav1.Now()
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

// remove deletes a pod, after giving it the condition by which a Job knows that the pod did not fail by itself.
func (s *server) remove(ctx context.Context, pod *ledger.Pod, d disruption, dryRun ...string) error {
	condition := corev1apply.PodCondition().WithType(corev1.DisruptionTarget).WithStatus(corev1.ConditionTrue).
		WithLastTransitionTime(metav1.Now()).WithReason(d.conditionReason).WithMessage(d.message)
	patch := corev1apply.Pod(pod.Name, pod.Namespace).WithUID(pod.UID).WithStatus(corev1apply.PodStatus().WithConditions(condition))
	if d.version != "" {
		patch.WithResourceVersion(d.version)
	}
	if err := patchStatus(ctx, s.client, patch, dryRun...); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	options := metav1.DeleteOptions{Preconditions: metav1.NewUIDPreconditions(string(pod.UID)), DryRun: dryRun}
	if err := s.client.CoreV1().Pods(pod.Namespace).Delete(ctx, pod.Name, options); err != nil {
		return fmt.Errorf("deleting pod %s: %w", pod.NamespacedName, err)
	}
	return nil
}
