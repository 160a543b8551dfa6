// Package commit is the only way to book cards: reserve them in the ledger, record that in the
// fence, write the Binding or the growth, and settle a write whose outcome is unknown. The
// extender that holds the fence's Lease also does all the other work, since the queue's holds are in its memory.
package commit

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"golang.org/x/sync/semaphore"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/kubernetes"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/util/flowcontrol"
	"k8s.io/client-go/util/workqueue"
	extenderv1 "k8s.io/kube-scheduler/extender/v1"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/gpuslice/gpuslice/extender/internal/ledger"
	"github.com/gpuslice/gpuslice/extender/internal/metrics"
	"github.com/gpuslice/gpuslice/extender/internal/podstatus"
	"github.com/gpuslice/gpuslice/extender/internal/queue"
	"github.com/gpuslice/gpuslice/extender/internal/watch"
)

const (
	// A bind is tried bindAttempts times while the pod changes under it, and
	// waits conflictWait each time for the watch to show the change.
	bindAttempts = 3
	conflictWait = 2 * time.Second
	// A gang's pod waits gangWait for the others, which leaves time to bind it within the request.
	gangWait, gangInterval = 15 * time.Second, 50 * time.Millisecond
	// maxSending bounds the writes under way. A slow API server would otherwise let all time out, and each must then be settled.
	maxSending = 64
)

// Committer is safe for concurrent use.
type Committer struct {
	core    corev1client.CoreV1Interface
	ledger  *ledger.Ledger
	queue   *queue.Queue
	status  *podstatus.Writer
	fence   fence
	sending *semaphore.Weighted
	// instance is the same after a restart, and differs between any two extenders that run.
	instance string
	// unsettled holds the reservations whose write has an unknown outcome.
	unsettled workqueue.TypedRateLimitingInterface[*ledger.Assumption]
	// grace is unrecordedGrace, and patience this extender's leaseTimeout.
	grace, patience time.Duration
	// leaseVersion was first seen at leaseSeenAt. Only keepLease uses them.
	leaseVersion string
	leaseSeenAt  time.Time
}

// New returns a Committer that is fenced by the named Lease.
func New(api kubernetes.Interface, l *ledger.Ledger, q *queue.Queue, status *podstatus.Writer, lease types.NamespacedName, instance string) *Committer {
	return &Committer{
		core: api.CoreV1(), ledger: l, queue: q, status: status, instance: instance, sending: semaphore.NewWeighted(maxSending),
		fence: fence{
			ledger: l, leases: api.CoordinationV1().Leases(lease.Namespace), name: lease.Name,
			writes: flowcontrol.NewTokenBucketRateLimiter(leaseWritesPerSecond, 1),
		},
		unsettled: workqueue.NewTypedRateLimitingQueue(workqueue.NewTypedItemExponentialFailureRateLimiter[*ledger.Assumption](100*time.Millisecond, 2*time.Second)),
		grace:     unrecordedGrace, patience: leaseTimeout + rand.N(leaseTimeout/2),
	}
}

// Run keeps the Lease and settles writes until ctx ends. The watches must have listed.
func (c *Committer) Run(ctx context.Context) {
	context.AfterFunc(ctx, c.unsettled.ShutDown)
	go wait.UntilWithContext(ctx, func(ctx context.Context) {
		if err := c.keepLease(ctx); err != nil && !errors.Is(err, errLeaseLost) && ctx.Err() == nil {
			log.FromContext(ctx).Error(err, "Could not keep the extenders' Lease, and will try again")
		}
	}, renewInterval)
	workqueue.ParallelizeUntil(ctx, podstatus.Workers, podstatus.Workers, func(int) {
		for c.settleNext(ctx) {
		}
	})
	if err := c.fence.resign(context.WithoutCancel(ctx)); err != nil {
		log.FromContext(ctx).Error(err, "Could not give up the extenders' Lease, so the next will wait for it to stand still")
	}
}

// Bind binds a pod to a node, with its cards.
func (c *Committer) Bind(ctx context.Context, args *extenderv1.ExtenderBindingArgs) error {
	again, err := c.tryBind(ctx, args)
	for attempt := 1; again && attempt < bindAttempts; attempt++ {
		again, err = c.tryBind(ctx, args)
	}
	return err
}

// tryBind reports whether a later version of the pod is worth another attempt.
func (c *Committer) tryBind(ctx context.Context, args *extenderv1.ExtenderBindingArgs) (again bool, err error) {
	pod, err := c.podToBind(ctx, args)
	if err != nil {
		return false, err
	}
	var t *term
	if pod.WantsCards() {
		if t, err = c.acquire(ctx); err != nil {
			return false, err
		}
	}
	if err := c.awaitGang(ctx, pod, args.Node); err != nil {
		return false, err
	}
	reservation, err := c.queue.Reserve(pod, args.Node)
	if errors.Is(err, queue.ErrBound) {
		return false, nil
	} else if err != nil {
		return false, err
	}
	annotations, err := reservation.Annotations()
	if err != nil {
		c.ledger.Forget(reservation)
		return false, err
	}
	unknown, err := c.commit(ctx, t, reservation, func() error { return c.sendBinding(ctx, reservation, annotations) })
	if unknown && apierrors.IsConflict(err) {
		ctx, cancel := context.WithTimeout(ctx, conflictWait)
		defer cancel()
		again = watch.Await(ctx, func() bool { return c.ledger.Assumed(pod.UID) != reservation }) == nil
	}
	if unknown {
		c.unsettled.Add(reservation)
	}
	return again, err
}

// awaitGang returns once the scheduler has asked to bind all of a pod's gang, so that none starts if it refuses one.
func (c *Committer) awaitGang(ctx context.Context, pod *ledger.Pod, node string) error {
	if pod.Gang == "" {
		return nil
	}
	err := wait.PollUntilContextTimeout(ctx, gangInterval, gangWait, true, func(context.Context) (bool, error) { return c.queue.Assemble(pod, node) })
	if wait.Interrupted(err) {
		return errors.New("the scheduler has yet to find a node for another pod of the gang")
	}
	return err
}

// Term is one holding of the Lease.
type Term struct{ term *term }

// Term returns the latest. A growth must be decided on after this call, or it may be on a ledger that lacks the last holder's Bindings.
func (c *Committer) Term() Term { return Term{c.fence.term.Load()} }

// Grow writes a growth that was reserved during a term.
func (c *Committer) Grow(ctx context.Context, during Term, growth queue.Growth) error {
	if !during.term.active() {
		c.ledger.Forget(growth.Reservation)
		return errLeaseLost
	}
	unknown, err := c.commit(ctx, during.term, growth.Reservation, func() error {
		err := c.status.Send(ctx, growth.Patch)
		if neverStored(err) && !apierrors.IsTooManyRequests(err) {
			c.queue.Spare(growth.Patch.Pod)
		}
		return err
	})
	if unknown {
		c.unsettled.Add(growth.Reservation)
	}
	return err
}

// commit records a reservation and then writes it, in the order that fence explains. With no term it
// records nothing, which suits a pod with no share. If the outcome is unknown, the caller must have it settled.
func (c *Committer) commit(ctx context.Context, t *term, reservation *ledger.Assumption, write func() error) (unknown bool, err error) {
	if t != nil {
		err = c.fence.confirm(ctx, t)
	}
	if err == nil {
		err = c.sending.Acquire(ctx, 1)
	}
	if err != nil {
		c.ledger.Forget(reservation)
		return false, err
	}
	defer c.sending.Release(1)
	err = write()
	if neverStored(err) {
		c.ledger.Forget(reservation)
		return false, err
	}
	return err != nil, err
}

func (c *Committer) podToBind(ctx context.Context, args *extenderv1.ExtenderBindingArgs) (*ledger.Pod, error) {
	// A hold has the pod as the scheduler sent it, which may be ahead of the watch.
	if assumed := c.ledger.Assumed(args.PodUID); assumed != nil {
		return assumed.Pod, nil
	}
	if pod := c.ledger.Pod(args.PodUID); pod != nil {
		return pod, nil
	}
	pod, err := c.core.Pods(args.PodNamespace).Get(ctx, args.PodName, metav1.GetOptions{})
	if err != nil {
		return nil, fmt.Errorf("reading the pod: %w", err)
	}
	if pod.UID != args.PodUID {
		return nil, errors.New("the pod was deleted, and another has its name")
	}
	return ledger.NewPod(pod), nil
}

func (c *Committer) sendBinding(ctx context.Context, reservation *ledger.Assumption, annotations map[string]string) error {
	pod := reservation.Pod
	binding := &corev1.Binding{
		ObjectMeta: metav1.ObjectMeta{Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID, ResourceVersion: pod.Version.String(), Annotations: annotations},
		Target:     corev1.ObjectReference{Kind: "Node", Name: reservation.Node},
	}
	// The client must not retry: a refusal would then say nothing of the attempt before it.
	return c.core.RESTClient().Post().MaxRetries(0).Timeout(podstatus.RequestTimeout).
		Namespace(pod.Namespace).Resource("pods").Name(pod.Name).SubResource("binding").Body(binding).Do(ctx).Error()
}

// neverStored reports whether an error proves that a write was not stored and
// never will be. A conflict does not: the API server also answers so when its
// own write to etcd times out.
func neverStored(err error) bool {
	return apierrors.IsNotFound(err) || apierrors.IsForbidden(err) || apierrors.IsUnauthorized(err) ||
		apierrors.IsInvalid(err) || apierrors.IsBadRequest(err) || apierrors.IsTooManyRequests(err)
}

// settleNext takes a reservation whose write has an unknown outcome, and bumps its pod's
// resource version. After that the write cannot be stored, and the watch ends the
// reservation either way. It returns false once the queue is shut down.
func (c *Committer) settleNext(ctx context.Context) bool {
	reservation, shutdown := c.unsettled.Get()
	if shutdown {
		return false
	}
	defer c.unsettled.Done(reservation)
	if c.ledger.Assumed(reservation.Pod.UID) == reservation {
		if err := c.status.Bump(ctx, reservation.Pod); err == nil {
			metrics.Calls.WithLabelValues(metrics.Settle).Inc()
		} else if !apierrors.IsNotFound(err) {
			log.FromContext(ctx).Error(err, "Could not settle a Binding whose outcome is unknown, and will try again")
			c.unsettled.AddRateLimited(reservation)
			return true
		}
	}
	c.unsettled.Forget(reservation)
	return true
}
