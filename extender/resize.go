package extender

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/util/flowcontrol"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/gpuslice/gpuslice/extender/internal/allocator"
	"github.com/gpuslice/gpuslice/extender/internal/ledger"
)

const (
	resizeInterval = 250 * time.Millisecond
	// While a resize waits, the holder renews the Lease every renewInterval. Another extender that has a step
	// to write takes a Lease that has stood still for leaseTimeout, and up to as much again so that two seldom try at once.
	renewInterval, leaseTimeout = 2 * time.Second, 4 * time.Second
	// fieldManager is how the chart's admission policy knows the extender's writes to a pod's records.
	fieldManager = "gpuslice-extender"
)

// resizer carries out resizes. A growth books cards, so it goes through the fence as a Binding does. But no scheduler's
// call says which extender leads, and one that took the Lease from a live holder would stop that one's binds for a while.
// So the holder does the work, and is replaced only if it shows no sign of life. Safety does not rest on that clock.
type resizer struct {
	*server
	// timeout is this extender's leaseTimeout.
	timeout time.Duration
	// failures keeps a pod that refuses a write from being sent one at each turn.
	failures  *flowcontrol.Backoff
	renewedAt time.Time
	// leaseVersion was first seen at leaseSeenAt, and steps have been due since.
	leaseVersion string
	leaseSeenAt  time.Time
}

func newResizer(s *server) *resizer {
	return &resizer{server: s, timeout: leaseTimeout + rand.N(leaseTimeout), failures: flowcontrol.NewBackOff(time.Second, time.Minute)}
}

func (r *resizer) run(ctx context.Context) {
	if err := r.turn(ctx); err != nil && ctx.Err() == nil && !errors.Is(err, errLeaseLost) {
		log.FromContext(ctx).Error(err, "Could not resize a pod, and will try again")
	}
}

func (r *resizer) turn(ctx context.Context) error {
	if r.synced() != nil {
		return nil
	}
	r.failures.GC()
	pods := r.ledger.Resizing()
	var due *ledger.Pod
	var waits bool
	for _, pod := range pods {
		step, _ := r.allocator.PlanResize(pod) // ReserveResize reports the error.
		if waits = waits || step.Waits(); step.Due() {
			due = pod
		}
	}
	t, err := r.lead(ctx, due)
	if t == nil || due == nil && !waits {
		return err
	}
	steps, err := r.reserve(pods)
	if time.Since(r.renewedAt) >= renewInterval || slices.ContainsFunc(steps, func(s allocator.ResizeStep) bool { return s.Growth != nil }) {
		if err := r.fence.confirm(ctx, t); err != nil {
			for _, step := range steps {
				r.release(step)
			}
			return err
		}
		r.renewedAt = time.Now()
	}
	var group errgroup.Group
	group.SetLimit(writers)
	for _, step := range steps {
		group.Go(func() error { return r.write(ctx, step) })
	}
	return errors.Join(err, group.Wait())
}

// lead returns this extender's term, or nil while resizes are another's to do. due is a pod that has a step to write, or nil.
func (r *resizer) lead(ctx context.Context, due *ledger.Pod) (*term, error) {
	seenAt := r.leaseSeenAt
	r.leaseSeenAt = time.Time{}
	if t := r.fence.term.Load(); t.active() {
		return t, nil
	} else if due == nil {
		return nil, nil
	}
	reading, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	lease, err := r.fence.leases.Get(reading, r.fence.name, metav1.GetOptions{})
	if client.IgnoreNotFound(err) != nil {
		return nil, fmt.Errorf("reading Lease %s: %w", r.fence.name, err)
	}
	if seenAt.IsZero() || lease.ResourceVersion != r.leaseVersion {
		r.leaseVersion, seenAt = lease.ResourceVersion, time.Now()
	}
	if time.Since(seenAt) < r.timeout {
		r.leaseSeenAt = seenAt
		return nil, nil
	}
	// The step may seem due only because this extender's watch lags.
	pod, err := r.client.CoreV1().Pods(due.Namespace).Get(reading, due.Name, metav1.GetOptions{})
	if err != nil || ledger.ParseVersion(pod.ResourceVersion) != due.Version {
		return nil, client.IgnoreNotFound(err)
	}
	return r.fence.acquire(ctx)
}

func (r *resizer) reserve(pods []*ledger.Pod) (steps []allocator.ResizeStep, errs error) {
	for _, pod := range pods {
		if r.failures.IsInBackOffSinceUpdate(string(pod.UID), time.Now()) {
			continue
		}
		switch step, err := r.allocator.ReserveResize(pod); {
		case err == nil && step.Due():
			steps = append(steps, step)
		case err != nil && !errors.Is(err, ledger.ErrStale):
			r.failures.Next(string(pod.UID), time.Now())
			errs = errors.Join(errs, fmt.Errorf("pod %s: %w", pod.NamespacedName, err))
		}
	}
	return steps, errs
}

func (r *resizer) release(step allocator.ResizeStep) {
	if step.Growth != nil {
		r.ledger.Forget(step.Growth)
	}
}

// write sends a step, and treats its reservation as tryBind does.
func (r *resizer) write(ctx context.Context, step allocator.ResizeStep) error {
	err := r.send(ctx, step)
	if neverStored(err) {
		r.release(step)
	} else if err != nil && step.Growth != nil {
		r.unsettled.Add(step.Growth)
	}
	if err == nil || apierrors.IsConflict(err) || apierrors.IsNotFound(err) {
		return nil
	}
	r.failures.Next(string(step.Pod.UID), time.Now())
	return fmt.Errorf("pod %s: %w", step.Pod.NamespacedName, err)
}

// send changes the records and the condition in one write, so that the agent's Done can only be about those records.
func (r *resizer) send(ctx context.Context, step allocator.ResizeStep) error {
	var patch struct {
		Metadata metav1.ObjectMeta `json:"metadata"`
		Status   corev1.PodStatus  `json:"status"`
	}
	patch.Metadata = metav1.ObjectMeta{UID: step.Pod.UID, ResourceVersion: step.Pod.Version.String(), Annotations: step.Annotations}
	was, condition := step.Pod.Resize, step.Status.Condition()
	if condition.LastTransitionTime = metav1.Unix(was.Since, 0); was.Status.Subject != step.Status.Subject {
		condition.LastTransitionTime = metav1.Now()
	}
	patch.Status.Conditions = []corev1.PodCondition{condition}
	body, err := json.Marshal(patch)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	// As with a Binding, the client must not retry.
	return r.client.CoreV1().RESTClient().Patch(types.StrategicMergePatchType).MaxRetries(0).Param("fieldManager", fieldManager).
		Namespace(step.Pod.Namespace).Resource("pods").Name(step.Pod.Name).SubResource("status").Body(body).Do(ctx).Error()
}
