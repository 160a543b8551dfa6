package extender

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"
	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	coordinationclient "k8s.io/client-go/kubernetes/typed/coordination/v1"
	"k8s.io/client-go/util/flowcontrol"
	"k8s.io/client-go/util/retry"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/gpuslice/gpuslice/extender/internal/ledger"
)

const (
	// inFlightAnnotation holds the Lease's record.
	inFlightAnnotation = "gpuslice.dev/bindings-in-flight"
	// leaseWritesPerSecond limits the writes to the Lease. Binds that come between two writes share the second.
	leaseWritesPerSecond = 10
	// idleCheckInterval is how soon an extender that gets no requests learns that it was replaced.
	idleCheckInterval = time.Second
	// acquireBackoff is how long an extender that has lost the Lease leaves it alone. A scheduler
	// that has lost its own lease stops sooner, and two that both run get to work in turn.
	acquireBackoff = 10 * time.Second
)

var errLeaseLost = errors.New("another extender has taken over")

// fence lets one extender bind shares at a time. The schedulers elect their leader,
// and the extender that the leader calls acquires a Lease at once, by writing its name there.
//
// No clock decides who may bind. Instead:
//
//   - A Binding applies to one version of its pod. Before sending it, an extender
//     records it in the Lease, with a write that fails unless the Lease still names it.
//   - An extender that takes the Lease reserves the cards of each Binding in the
//     record, until its watch shows a later version of that pod.
//
// So a Binding of an earlier holder, however late, is either in the new
// holder's ledger or names a version that has passed. The same goes for the write by which a bound pod grows.
type fence struct {
	client kubernetes.Interface
	ledger *ledger.Ledger
	leases coordinationclient.LeaseInterface
	name   string
	// settle takes a reservation whose Binding has an unknown outcome.
	settle func(*ledger.Assumption)
	// grace is unrecordedGrace, but for tests.
	grace time.Duration

	// term is the latest, or nil before the first takeover.
	term    atomic.Pointer[term]
	flights singleflight.Group
	// writing keeps this extender's writes to the Lease from conflicting with each other.
	writing sync.Mutex
	writes  flowcontrol.RateLimiter
}

// record is what a holder of the Lease tells the next.
type record struct {
	// Holder tells a record from one that an extender which keeps none has left standing.
	Holder string `json:"holder"`
	ledger.InFlight
}

// recordOf returns the record of the Lease's holder, if it has kept one.
func recordOf(lease *coordinationv1.Lease) (r record, kept bool) {
	err := json.Unmarshal([]byte(lease.Annotations[inFlightAnnotation]), &r)
	return r, err == nil && r.Holder != "" && r.Holder == holderOf(lease)
}

func (r record) writeTo(lease *coordinationv1.Lease) error {
	text, err := json.Marshal(r)
	metav1.SetMetaDataAnnotation(&lease.ObjectMeta, inFlightAnnotation, string(text))
	return err
}

func holderOf(lease *coordinationv1.Lease) string { return ptr.Deref(lease.Spec.HolderIdentity, "") }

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

// confirm returns nil once the Lease, still naming the term, records the reservations that were made before the call.
func (f *fence) confirm(ctx context.Context, t *term) (err error) {
	select {
	case <-ctx.Done():
		err = ctx.Err()
	case result := <-f.flights.DoChan(t.identity, func() (any, error) { return nil, f.writeRecord(context.WithoutCancel(ctx), t) }):
		err = result.Err
	}
	if err != nil && !errors.Is(err, errLeaseLost) {
		return fmt.Errorf("writing Lease %s: %w", f.name, err)
	}
	return err
}

func (f *fence) writeRecord(ctx context.Context, t *term) error {
	f.writing.Lock()
	defer f.writing.Unlock()
	f.writes.Accept()
	// Later callers must not join this write, which may lack their reservations.
	f.flights.Forget(t.identity)
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	return retry.RetryOnConflict(retry.DefaultRetry, func() error {
		lease, err := f.readLease(ctx, t)
		if err != nil {
			return err
		}
		// Each write changes the Lease, so that an earlier one which timed out cannot be stored after it.
		lease.Spec.RenewTime = new(metav1.NowMicro())
		if err := (record{t.identity, f.ledger.InFlight()}).writeTo(lease); err != nil {
			return err
		}
		_, err = f.leases.Update(ctx, lease, metav1.UpdateOptions{})
		return err
	})
}

// readLease returns the Lease if it names the term. If it does not, the term ends.
func (f *fence) readLease(ctx context.Context, t *term) (*coordinationv1.Lease, error) {
	lease, err := f.leases.Get(ctx, f.name, metav1.GetOptions{})
	switch {
	case client.IgnoreNotFound(err) != nil:
		return nil, err
	case err == nil && holderOf(lease) == t.identity:
		return lease, nil
	case f.term.CompareAndSwap(t, &term{takeover: t.takeover, lostAt: time.Now()}):
		log.FromContext(ctx).Info("Another extender has taken over binding")
	}
	return nil, errLeaseLost
}

// check notices a lost Lease while no bind does. Each bind confirms for itself, and reports what goes wrong.
func (f *fence) check(ctx context.Context) {
	if t := f.term.Load(); t.active() {
		ctx, cancel := context.WithTimeout(ctx, requestTimeout)
		defer cancel()
		_, _ = f.readLease(ctx, t)
	}
}
