package extender

import (
	"context"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	extenderv1 "k8s.io/kube-scheduler/extender/v1"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/gpuslice/gpuslice/extender/internal/ledger"
)

const (
	// A bind is tried bindAttempts times while the pod changes under it, and
	// waits conflictWait each time for the watch to show the change.
	bindAttempts = 3
	conflictWait = 2 * time.Second
)

func (s *server) bind(ctx context.Context, args *extenderv1.ExtenderBindingArgs) (extenderv1.ExtenderBindingResult, error) {
	if args.PodNamespace == "" || args.PodName == "" || args.PodUID == "" || args.Node == "" {
		return extenderv1.ExtenderBindingResult{}, errors.New("PodNamespace, PodName, PodUID and Node are all required")
	}
	again, err := s.tryBind(ctx, args)
	for attempt := 1; again && attempt < bindAttempts; attempt++ {
		again, err = s.tryBind(ctx, args)
	}
	s.metrics.countBind(err)
	if err != nil {
		log.FromContext(ctx).Info("Did not bind", "pod", args.PodNamespace+"/"+args.PodName, "node", args.Node, "reason", err.Error())
		return extenderv1.ExtenderBindingResult{Error: err.Error()}, nil
	}
	return extenderv1.ExtenderBindingResult{}, nil
}

// tryBind reserves, confirms and writes, in the order that fence explains. It
// reports whether a later version of the pod is worth another attempt.
func (s *server) tryBind(ctx context.Context, args *extenderv1.ExtenderBindingArgs) (again bool, err error) {
	pod, err := s.podToBind(ctx, args)
	if err != nil {
		return false, err
	}
	var term *term
	if pod.WantsCards() {
		if term, err = s.fence.acquire(ctx); err != nil {
			return false, err
		}
	}
	reservation, err := s.allocator.Reserve(pod, args.Node)
	if errors.Is(err, ledger.ErrBound) {
		return false, nil
	}
	if err != nil {
		return false, err
	}
	annotations, err := reservation.Annotations()
	if err == nil && term != nil {
		err = s.fence.confirm(ctx, term)
	}
	if err != nil {
		s.ledger.Forget(reservation)
		return false, err
	}

	switch err = s.sendBinding(ctx, reservation.Pod, args.Node, annotations); {
	case err == nil:
		return false, nil
	case neverStored(err):
		s.ledger.Forget(reservation)
		return false, err
	case apierrors.IsConflict(err):
		ctx, cancel := context.WithTimeout(ctx, conflictWait)
		defer cancel()
		again = await(ctx, func() bool { return s.ledger.Assumed(pod.UID) != reservation }) == nil
	}
	s.unsettled.Add(reservation)
	return again, err
}

func (s *server) podToBind(ctx context.Context, args *extenderv1.ExtenderBindingArgs) (*ledger.Pod, error) {
	if err := s.awaitSync(ctx); err != nil {
		return nil, err
	}
	// A hold has the pod as the scheduler sent it, which may be ahead of the watch.
	if assumed := s.ledger.Assumed(args.PodUID); assumed != nil {
		return assumed.Pod, nil
	}
	if pod := s.ledger.Pod(args.PodUID); pod != nil {
		return pod, nil
	}
	pod, err := s.client.CoreV1().Pods(args.PodNamespace).Get(ctx, args.PodName, metav1.GetOptions{})
	if err != nil {
		return nil, fmt.Errorf("reading the pod: %w", err)
	}
	if pod.UID != args.PodUID {
		return nil, errors.New("the pod was deleted, and another has its name")
	}
	return ledger.NewPod(pod), nil
}

func (s *server) sendBinding(ctx context.Context, pod *ledger.Pod, node string, annotations map[string]string) error {
	binding := &corev1.Binding{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID, ResourceVersion: pod.Version.String(),
			Annotations: annotations,
		},
		Target: corev1.ObjectReference{Kind: "Node", Name: node},
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	// The client must not retry: a refusal would then say nothing of the attempt before it.
	return s.client.CoreV1().RESTClient().Post().MaxRetries(0).
		Namespace(pod.Namespace).Resource("pods").Name(pod.Name).SubResource("binding").
		Body(binding).Do(ctx).Error()
}

// neverStored reports whether an error proves that a Binding was not stored and
// never will be. A conflict does not: the API server also answers so when its
// own write to etcd times out.
func neverStored(err error) bool {
	return apierrors.IsNotFound(err) || apierrors.IsForbidden(err) || apierrors.IsUnauthorized(err) ||
		apierrors.IsInvalid(err) || apierrors.IsBadRequest(err) || apierrors.IsTooManyRequests(err)
}

// settleNext takes a reservation whose Binding has an unknown outcome, and bumps its pod's
// resource version. After that the Binding cannot be stored, and the watch ends the
// reservation either way. It returns false once the queue is shut down.
func (s *server) settleNext(ctx context.Context) bool {
	reservation, shutdown := s.unsettled.Get()
	if shutdown {
		return false
	}
	defer s.unsettled.Done(reservation)
	if s.ledger.Assumed(reservation.Pod.UID) == reservation {
		if err := bumpVersion(ctx, s.client, reservation.Pod.NamespacedName); err == nil {
			s.metrics.writes.WithLabelValues(settleKind).Inc()
		} else if !apierrors.IsNotFound(err) {
			log.FromContext(ctx).Error(err, "Could not settle a Binding whose outcome is unknown, and will try again")
			s.unsettled.AddRateLimited(reservation)
			return true
		}
	}
	s.unsettled.Forget(reservation)
	return true
}
