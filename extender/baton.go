package extender

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"
	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	coordinationclient "k8s.io/client-go/kubernetes/typed/coordination/v1"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/log"
)

const (
	// takeTimeout bounds a takeover, which writes to every waiting share pod.
	takeTimeout = 5 * time.Minute
	// readGap is the least time between two reads of the Lease. Binds that come meanwhile share the next.
	readGap = 100 * time.Millisecond
	// idleCheck is how soon an extender that gets no calls learns that it was replaced.
	idleCheck = time.Second
	// standDown is how long a deposed extender leaves the baton alone. A scheduler
	// that has lost its lease stops sooner, and two that both run get to work in turn.
	standDown = 10 * time.Second
)

var errDeposed = errors.New("another extender has taken over")

// baton is the right to bind. The schedulers elect their leader, and whichever
// extender the leader calls takes the baton at once, by writing its name in a Lease.
//
// No clock decides who may bind. Instead:
//
//   - A Binding applies to one version of its pod. After reading that version
//     and before sending, an extender confirms that the Lease still names it.
//   - After writing the Lease and before deciding anything, an extender fences:
//     it makes a new version of each waiting pod, and waits until its watch shows them.
//
// So a Binding of an earlier holder, however late, is either in the new
// holder's ledger or names a version that has passed.
type baton struct {
	leases coordinationclient.LeaseInterface
	name   string
	fence  func(context.Context) error

	// held is nil unless this extender has fenced, and knows of no later holder.
	held   atomic.Pointer[term]
	taking singleflight.Group

	// reading is locked during a read of the Lease and the gap after it.
	reading sync.Mutex

	mu   sync.Mutex
	next *leaseRead
	// notBefore is the end of a stand-down.
	notBefore time.Time
}

// term is one unbroken holding of the baton. Its name is never used again.
type term struct {
	name string
	// took is the time that the takeover took.
	took time.Duration
}

type leaseRead struct {
	done   chan struct{}
	holder string
	err    error
}

// hold returns the current term, and takes the baton if there is none.
func (b *baton) hold(ctx context.Context) (*term, error) {
	if t := b.held.Load(); t != nil {
		return t, nil
	}
	b.mu.Lock()
	pause := time.Until(b.notBefore)
	b.mu.Unlock()
	select {
	case <-ctx.Done():
		return nil, errDeposed
	case <-time.After(pause):
	}
	// A takeover outlives the request that started it, or a long one would never end.
	taken := b.taking.DoChan("", func() (any, error) {
		if t := b.held.Load(); t != nil {
			return t, nil
		}
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), takeTimeout)
		defer cancel()
		return b.take(ctx)
	})
	select {
	case <-ctx.Done():
		return nil, fmt.Errorf("the extender is still taking over: %w", ctx.Err())
	case result := <-taken:
		return result.Val.(*term), result.Err
	}
}

func (b *baton) take(ctx context.Context) (*term, error) {
	start := time.Now()
	// The host's name is there for people, and the rest makes the term unique.
	host, _ := os.Hostname()
	t := &term{name: host + "_" + rand.Text()}
	if err := b.sign(ctx, t); err != nil {
		return nil, fmt.Errorf("taking Lease %s: %w", b.name, err)
	}
	if err := b.fence(ctx); err != nil {
		return nil, fmt.Errorf("catching up with the cluster: %w", err)
	}
	t.took = time.Since(start)
	b.held.Store(t)
	log.FromContext(ctx).Info("Took over binding", "term", t.name, "took", t.took)
	return t, nil
}

func (b *baton) sign(ctx context.Context, t *term) error {
	spec := coordinationv1.LeaseSpec{HolderIdentity: &t.name, AcquireTime: ptr.To(metav1.NowMicro())}
	lease, err := b.leases.Get(ctx, b.name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		_, err = b.leases.Create(ctx, &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Name: b.name}, Spec: spec}, metav1.CreateOptions{})
		return err
	}
	if err != nil {
		return err
	}
	spec.LeaseTransitions = ptr.To(ptr.Deref(lease.Spec.LeaseTransitions, 0) + 1)
	lease.Spec = spec
	_, err = b.leases.Update(ctx, lease, metav1.UpdateOptions{})
	return err
}

// confirm returns nil if the Lease named the term at some moment after confirm was called.
func (b *baton) confirm(ctx context.Context, t *term) error {
	b.mu.Lock()
	if b.next == nil {
		b.next = &leaseRead{done: make(chan struct{})}
		go b.read(context.WithoutCancel(ctx))
	}
	read := b.next
	b.mu.Unlock()

	select {
	case <-ctx.Done():
		return fmt.Errorf("reading Lease %s: %w", b.name, ctx.Err())
	case <-read.done:
	}
	switch {
	case read.err != nil:
		return fmt.Errorf("reading Lease %s: %w", b.name, read.err)
	case read.holder != t.name:
		b.mu.Lock()
		defer b.mu.Unlock()
		if b.held.CompareAndSwap(t, nil) {
			b.notBefore = time.Now().Add(standDown + t.took)
			log.FromContext(ctx).Info("Another extender has taken over binding", "term", read.holder)
		}
		return errDeposed
	}
	return nil
}

// read answers all who asked before it began.
func (b *baton) read(ctx context.Context) {
	b.reading.Lock()
	b.mu.Lock()
	read := b.next
	b.next = nil
	b.mu.Unlock()

	ctx, cancel := context.WithTimeout(ctx, writeTimeout)
	defer cancel()
	lease, err := b.leases.Get(ctx, b.name, metav1.GetOptions{})
	if err == nil {
		read.holder = ptr.Deref(lease.Spec.HolderIdentity, "")
	} else if !apierrors.IsNotFound(err) {
		read.err = err
	}
	close(read.done)
	time.AfterFunc(readGap, b.reading.Unlock)
}

// watch keeps held true to the Lease while no bind does.
func (b *baton) watch(ctx context.Context) {
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		if t := b.held.Load(); t != nil {
			// Each bind confirms for itself, and reports what goes wrong.
			_ = b.confirm(ctx, t)
		}
	}, idleCheck)
}
