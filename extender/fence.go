package extender

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/singleflight"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	coordinationclient "k8s.io/client-go/kubernetes/typed/coordination/v1"
	"k8s.io/client-go/tools/pager"
	"k8s.io/client-go/util/flowcontrol"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/extender/internal/ledger"
)

const (
	// takeoverTimeout bounds a takeover, which writes to every waiting share pod.
	takeoverTimeout = 5 * time.Minute
	// leaseReadsPerSecond limits the reads of the Lease. Binds that come between two reads share the second.
	leaseReadsPerSecond = 10
	// idleCheckInterval is how soon an extender that gets no requests learns that it was replaced.
	idleCheckInterval = time.Second
	// acquireBackoff is how long an extender that has lost the Lease leaves it alone. A scheduler
	// that has lost its own lease stops sooner, and two that both run get to work in turn.
	acquireBackoff = 10 * time.Second
)

var (
	errLeaseLost = errors.New("another extender has taken over")
	// errNoWaitingPods means that there was no pod to write to, and so no way to tell that the watch is up to date.
	errNoWaitingPods = errors.New("no share pod is waiting to be bound")
)

// fence lets one extender bind shares at a time. The schedulers elect their leader,
// and the extender that the leader calls acquires a Lease at once, by writing its name there.
//
// No clock decides who may bind. Instead:
//
//   - A Binding applies to one version of its pod. After reading that version
//     and before sending, an extender confirms that the Lease still names it.
//   - After writing the Lease and before deciding anything, an extender bumps the
//     resource version of each waiting pod, and waits until its watch shows that.
//
// So a Binding of an earlier holder, however late, is either in the new
// holder's ledger or names a version that has passed.
type fence struct {
	client kubernetes.Interface
	ledger *ledger.Ledger
	leases coordinationclient.LeaseInterface
	name   string

	// term is the latest, or nil before the first takeover.
	term    atomic.Pointer[term]
	flights singleflight.Group
	reads   flowcontrol.RateLimiter
}

// term is one unbroken holding of the Lease. Its identity is never used again.
type term struct {
	identity string
	takeover time.Duration
	// lostAt is zero until this extender learns of a later holder.
	lostAt time.Time
}

func (t *term) active() bool { return t != nil && t.lostAt.IsZero() }

// acquire returns the active term, and takes over if there is none.
func (f *fence) acquire(ctx context.Context) (*term, error) {
	if t := f.term.Load(); t.active() {
		return t, nil
	} else if t != nil {
		select {
		case <-ctx.Done():
			return nil, errLeaseLost
		case <-time.After(acquireBackoff + t.takeover - time.Since(t.lostAt)):
		}
	}
	// A takeover outlives the request that started it, or a long one would never end.
	done := f.flights.DoChan("takeover", func() (any, error) { return f.takeOver(context.WithoutCancel(ctx)) })
	select {
	case <-ctx.Done():
		return nil, fmt.Errorf("the extender is still taking over: %w", ctx.Err())
	case result := <-done:
		return result.Val.(*term), result.Err
	}
}

func (f *fence) takeOver(ctx context.Context) (*term, error) {
	if t := f.term.Load(); t.active() {
		return t, nil
	}
	ctx, cancel := context.WithTimeout(ctx, takeoverTimeout)
	defer cancel()
	start := time.Now()
	// The host's name is there for people, and the rest makes the identity unique.
	host, _ := os.Hostname()
	identity := host + "_" + rand.Text()
	if err := f.writeLease(ctx, identity); err != nil {
		return nil, fmt.Errorf("taking Lease %s: %w", f.name, err)
	}
	if err := f.bumpWaitingPods(ctx); err != nil {
		return nil, fmt.Errorf("catching up with the cluster: %w", err)
	}
	t := &term{identity: identity, takeover: time.Since(start)}
	f.term.Store(t)
	log.FromContext(ctx).Info("Took over binding", "term", identity, "took", t.takeover)
	return t, nil
}

func (f *fence) writeLease(ctx context.Context, identity string) error {
	spec := coordinationv1.LeaseSpec{HolderIdentity: &identity, AcquireTime: new(metav1.NowMicro())}
	lease, err := f.leases.Get(ctx, f.name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		_, err = f.leases.Create(ctx, &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Name: f.name}, Spec: spec}, metav1.CreateOptions{})
	} else if err == nil {
		spec.LeaseTransitions = new(ptr.Deref(lease.Spec.LeaseTransitions, 0) + 1)
		lease.Spec = spec
		_, err = f.leases.Update(ctx, lease, metav1.UpdateOptions{})
	}
	return err
}

// bumpWaitingPods bumps the resource version of each share pod that an earlier
// extender may be binding, and waits for the watch to show the last of them.
func (f *fence) bumpWaitingPods(ctx context.Context) error {
	waiting, err := f.listWaitingPods(ctx)
	if err != nil {
		return fmt.Errorf("listing the pods that wait: %w", err)
	}
	versions := make([]ledger.Version, len(waiting))
	group, groupCtx := errgroup.WithContext(ctx)
	group.SetLimit(writers)
	for i, name := range waiting {
		group.Go(func() error {
			pod, err := patchStatus(groupCtx, f.client, bump(name))
			// The watch shows nothing of a pod that has ended.
			if err == nil && pod.Status.Phase != corev1.PodSucceeded && pod.Status.Phase != corev1.PodFailed {
				versions[i] = ledger.ParseVersion(pod.ResourceVersion)
			}
			return client.IgnoreNotFound(err)
		})
	}
	if err := group.Wait(); err != nil {
		return err
	}
	last := slices.Max(append(versions, 0))
	if last == 0 {
		return errNoWaitingPods
	}
	return await(ctx, func() bool { return f.ledger.Snapshot().Version >= last })
}

func (f *fence) listWaitingPods(ctx context.Context) (names []types.NamespacedName, err error) {
	pods := pager.New(func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
		return f.client.CoreV1().Pods(metav1.NamespaceAll).List(ctx, options)
	})
	pods.PageBufferSize = 1
	err = pods.EachListItem(ctx, metav1.ListOptions{FieldSelector: "spec.nodeName=," + livePods}, func(item runtime.Object) error {
		pod := item.(*corev1.Pod)
		if metav1.HasAnnotation(pod.ObjectMeta, share.LimitsAnnotation) && len(pod.Spec.SchedulingGates) == 0 {
			names = append(names, client.ObjectKeyFromObject(pod))
		}
		return nil
	})
	return names, err
}

// confirm returns nil if the Lease named the term at some moment after confirm was called.
func (f *fence) confirm(ctx context.Context, t *term) error {
	var read singleflight.Result
	select {
	case <-ctx.Done():
		read.Err = ctx.Err()
	case read = <-f.flights.DoChan("read", func() (any, error) { return f.readHolder(context.WithoutCancel(ctx)) }):
	}
	switch {
	case read.Err != nil:
		return fmt.Errorf("reading Lease %s: %w", f.name, read.Err)
	case read.Val == t.identity:
		return nil
	case f.term.CompareAndSwap(t, &term{takeover: t.takeover, lostAt: time.Now()}):
		log.FromContext(ctx).Info("Another extender has taken over binding", "term", read.Val)
	}
	return errLeaseLost
}

// readHolder returns the identity in the Lease, or "" if there is none.
func (f *fence) readHolder(ctx context.Context) (string, error) {
	f.reads.Accept()
	// Later callers must not join this read, since the API server may have answered it before they called.
	f.flights.Forget("read")
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	lease, err := f.leases.Get(ctx, f.name, metav1.GetOptions{})
	if err != nil {
		return "", client.IgnoreNotFound(err)
	}
	return ptr.Deref(lease.Spec.HolderIdentity, ""), nil
}

// check notices a lost Lease while no bind does. Each bind confirms for itself, and reports what goes wrong.
func (f *fence) check(ctx context.Context) {
	if t := f.term.Load(); t.active() {
		_ = f.confirm(ctx, t)
	}
}
