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
	// writeTimeout bounds one request to the API server.
	writeTimeout = 10 * time.Second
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

// tryBind reserves, confirms and writes, in the order that baton explains. It
// reports whether a later version of the pod is worth another attempt.
func (s *server) tryBind(ctx context.Context, args *extenderv1.ExtenderBindingArgs) (again bool, err error) {
	if err := s.awaitSync(ctx); err != nil {
		return false, err
	}
	pod, err := s.podToBind(ctx, args)
	if err != nil {
		return false, err
	}
	var held *term
	if pod.Shares() {
		if held, err = s.baton.hold(ctx); err != nil {
			return false, err
		}
	}
	reservation, err := s.books.Reserve(pod, args.Node)
	if errors.Is(err, ledger.ErrBound) {
		return false, nil
	}
	if err != nil {
		return false, err
	}
	if pod.Shares() {
		if err := s.baton.confirm(ctx, held); err != nil {
			s.books.Cancel(reservation)
			return false, err
		}
	}

	switch err = s.sendBinding(ctx, reservation, args.Node); {
	case err == nil:
		return false, nil
	case neverStored(err):
		s.books.Cancel(reservation)
		return false, err
	case apierrors.IsConflict(err):
		ctx, cancel := context.WithTimeout(ctx, conflictWait)
		defer cancel()
		again = await(ctx, func() bool { return s.books.Settled(reservation) }) == nil
	}
	s.books.Doubt(reservation)
	return again, err
}

func (s *server) podToBind(ctx context.Context, args *extenderv1.ExtenderBindingArgs) (*ledger.Pod, error) {
	if pod := s.books.Pod(args.PodUID); pod != nil {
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

func (s *server) sendBinding(ctx context.Context, r ledger.Reservation, node string) error {
	binding := &corev1.Binding{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: r.Pod.Namespace, Name: r.Pod.Name, UID: r.Pod.UID, ResourceVersion: r.Pod.Version.String(),
			Annotations: r.Annotations,
		},
		Target: corev1.ObjectReference{Kind: "Node", Name: node},
	}
	ctx, cancel := context.WithTimeout(ctx, writeTimeout)
	defer cancel()
	// After a retry, a refusal would say nothing of the attempt before it.
	return s.client.CoreV1().RESTClient().Post().MaxRetries(0).
		Namespace(r.Pod.Namespace).Resource("pods").Name(r.Pod.Name).SubResource("binding").
		Body(binding).Do(ctx).Error()
}

// neverStored reports whether an error proves that a Binding was not stored and
// never will be. A conflict does not: the API server also answers so when its
// own write to etcd times out.
func neverStored(err error) bool {
	return apierrors.IsNotFound(err) || apierrors.IsForbidden(err) || apierrors.IsUnauthorized(err) ||
		apierrors.IsInvalid(err) || apierrors.IsBadRequest(err) || apierrors.IsTooManyRequests(err)
}
