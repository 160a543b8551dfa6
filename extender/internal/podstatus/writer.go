package podstatus

import (
	"context"
	"encoding/json"
	"fmt"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/cache"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/extender/internal/ledger"
	"github.com/gpuslice/gpuslice/extender/internal/metrics"
)

const (
	// RequestTimeout bounds each of the extender's requests to the API server.
	RequestTimeout = 10 * time.Second
	// Workers is the number of objects to which each of the extender's loops writes at once.
	Workers = 16
	// fieldManager is how the chart's admission policy knows the extender's writes to a pod's records.
	fieldManager = "gpuslice-extender"
)

// Writer sends patches. It is safe for concurrent use.
type Writer struct {
	core  rest.Interface
	queue workqueue.TypedRateLimitingInterface[types.UID]
	// passed holds the version up to which patches are out of date, since the watch has yet to show the last write.
	passed *cache.Expiring

	mu     sync.Mutex
	wanted map[types.UID]*Patch
}

// NewWriter takes the client of the core API group.
func NewWriter(core rest.Interface) *Writer {
	backoff := workqueue.NewTypedItemExponentialFailureRateLimiter[types.UID](100*time.Millisecond, time.Minute)
	return &Writer{core: core, queue: workqueue.NewTypedRateLimitingQueue(backoff), passed: cache.NewExpiring(), wanted: map[types.UID]*Patch{}}
}

// Want has patches written in the background, in place of all that still wait.
func (w *Writer) Want(patches []*Patch) {
	w.mu.Lock()
	defer w.mu.Unlock()
	clear(w.wanted)
	for _, p := range patches {
		w.wanted[p.Pod.UID] = p
		// A pod whose write has failed is sitting out its backoff.
		if w.queue.NumRequeues(p.Pod.UID) == 0 {
			w.queue.Add(p.Pod.UID)
		}
	}
}

// Run writes the queued patches until ctx ends.
func (w *Writer) Run(ctx context.Context) {
	context.AfterFunc(ctx, w.queue.ShutDown)
	workqueue.ParallelizeUntil(ctx, Workers, Workers, func(int) {
		for w.writeNext(ctx) {
		}
	})
}

func (w *Writer) writeNext(ctx context.Context) bool {
	uid, shutdown := w.queue.Get()
	if shutdown {
		return false
	}
	defer w.queue.Done(uid)
	w.mu.Lock()
	p := w.wanted[uid]
	w.mu.Unlock()
	if p == nil || w.outdated(p) {
		w.queue.Forget(uid)
		return true
	}
	// After a conflict the watch shows a later version, for which the caller makes another patch.
	switch err := w.Send(ctx, p); {
	case err == nil:
		w.queue.Forget(uid)
		p.count()
	case apierrors.IsConflict(err), apierrors.IsNotFound(err), ctx.Err() != nil:
		w.queue.Forget(uid)
	default:
		log.FromContext(ctx).Error(err, "Could not write to a pod, and will try again")
		w.queue.AddRateLimited(uid)
	}
	return true
}

func (w *Writer) outdated(p *Patch) bool {
	passed, found := w.passed.Get(p.Pod.UID)
	return found && p.Pod.Version <= passed.(ledger.Version)
}

func (p *Patch) count() {
	if p.Woken {
		metrics.Calls.WithLabelValues(metrics.Wake).Inc()
	} else if p.nominated != nil && *p.nominated == "" {
		metrics.Calls.WithLabelValues(metrics.Withdraw).Inc()
	}
}

// Send writes a patch now, and once. All but the gate goes to the status
// subresource, which a scheduler may write already and webhooks on pods don't see.
func (w *Writer) Send(ctx context.Context, p *Patch, dryRun ...string) error {
	if p.changesStatus() {
		body, err := json.Marshal(p)
		if err != nil {
			return err
		}
		if err := w.patch(ctx, p.Pod, body, dryRun, "status"); err != nil {
			return err
		}
	}
	if !p.Ungated {
		return nil
	}
	const lift = `{"metadata":{"uid":%q},"spec":{"schedulingGates":[{"name":%q,"$patch":"delete"}]}}`
	return w.patch(ctx, p.Pod, fmt.Appendf(nil, lift, p.Pod.UID, share.QueueGate), dryRun)
}

func (w *Writer) patch(ctx context.Context, pod *ledger.Pod, body []byte, dryRun []string, subresource ...string) error {
	var stored corev1.Pod
	// The client must not retry: a refusal would then say nothing of the attempt before it.
	err := w.core.Patch(types.StrategicMergePatchType).MaxRetries(0).Timeout(RequestTimeout).
		VersionedParams(&metav1.PatchOptions{FieldManager: fieldManager, DryRun: dryRun}, scheme.ParameterCodec).
		Namespace(pod.Namespace).Resource("pods").Name(pod.Name).SubResource(subresource...).Body(body).Do(ctx).Into(&stored)
	if err != nil {
		return fmt.Errorf("patching pod %s: %w", pod.NamespacedName, err)
	}
	w.passed.Set(pod.UID, ledger.ParseVersion(stored.ResourceVersion)-1, RequestTimeout)
	return nil
}

// Bump gives a pod a new version, through a condition if its annotations are full.
func (w *Writer) Bump(ctx context.Context, pod *ledger.Pod) error {
	now := time.Now()
	// Any pod of that name will do, and a UID that differed would look like full annotations.
	named := &ledger.Pod{NamespacedName: pod.NamespacedName}
	patch := &Patch{Pod: named, Unconditional: true, now: now}
	if err := w.Send(ctx, patch.Wake(now)); !apierrors.IsInvalid(err) {
		return err
	}
	patch.annotations = nil
	return w.Send(ctx, patch.Flag(share.WokenAnnotation, "Woken", now.Format(time.RFC3339Nano)))
}
