package extender

import (
	"context"
	"crypto/rand"
	"fmt"
	"os"
	"time"

	"golang.org/x/sync/errgroup"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/pager"
	"k8s.io/client-go/util/retry"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/extender/internal/ledger"
)

const (
	// takeoverTimeout bounds a takeover. One that finds no record writes to every waiting share pod.
	takeoverTimeout = 5 * time.Minute
	// unrecordedGrace outlasts a request, after which its sender has cancelled it.
	unrecordedGrace = requestTimeout + 5*time.Second
)

// takeOver starts a term, once the ledger counts every Binding of the earlier ones.
func (f *fence) takeOver(ctx context.Context) (*term, error) {
	if t := f.term.Load(); t.active() {
		return t, nil
	}
	ctx, cancel := context.WithTimeout(ctx, takeoverTimeout)
	defer cancel()
	start := time.Now()
	// The host's name is there for people, and the rest makes the identity unique.
	host, _ := os.Hostname()
	t := &term{identity: host + "_" + rand.Text()}

	var inherited record
	var recorded bool
	if err := retry.RetryOnConflict(retry.DefaultRetry, func() (err error) {
		inherited, recorded, err = f.takeLease(ctx, t.identity)
		return err
	}); err != nil {
		return nil, fmt.Errorf("taking Lease %s: %w", f.name, err)
	}
	if !recorded {
		settled, err := f.settleUnrecorded(ctx)
		if err != nil {
			return nil, fmt.Errorf("catching up with the cluster: %w", err)
		}
		inherited.InFlight = ledger.InFlight{Settled: settled}
	}
	if err := await(ctx, func() bool { return f.ledger.Snapshot().Version >= inherited.Latest() }); err != nil {
		return nil, fmt.Errorf("waiting for the watch of pods: %w", err)
	}
	for _, reservation := range f.ledger.Adopt(inherited.InFlight) {
		f.settle(reservation)
	}
	if !recorded {
		if err := f.confirm(ctx, t); err != nil {
			return nil, err
		}
	}
	t.takeover = time.Since(start)
	f.term.Store(t)
	log.FromContext(ctx).Info("Took over binding", "term", t.identity, "took", t.takeover, "recorded", recorded)
	return t, nil
}

// takeLease writes a new holder in the Lease, and returns the last holder's record.
// The record stays in the Lease, in case this extender ends before it has written its own.
func (f *fence) takeLease(ctx context.Context, identity string) (r record, recorded bool, err error) {
	spec := coordinationv1.LeaseSpec{HolderIdentity: &identity, AcquireTime: new(metav1.NowMicro())}
	lease, err := f.leases.Get(ctx, f.name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		_, err = f.leases.Create(ctx, &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Name: f.name}, Spec: spec}, metav1.CreateOptions{})
		return record{}, false, err
	} else if err != nil {
		return record{}, false, err
	}
	pods, err := f.client.CoreV1().Pods(metav1.NamespaceAll).List(ctx, metav1.ListOptions{Limit: 1})
	if err != nil {
		return record{}, false, err
	}
	// A Lease that was restored from a backup may name versions that this cluster has yet to reach.
	r, recorded = recordOf(lease)
	if recorded = recorded && r.Latest() <= ledger.ParseVersion(pods.ResourceVersion); recorded {
		if err := (record{identity, r.InFlight}).writeTo(lease); err != nil {
			return record{}, false, err
		}
	}
	spec.LeaseTransitions = new(ptr.Deref(lease.Spec.LeaseTransitions, 0) + 1)
	lease.Spec = spec
	_, err = f.leases.Update(ctx, lease, metav1.UpdateOptions{})
	return r, recorded, err
}

// settleUnrecorded fences a holder that left no record, and so may be binding any waiting
// share pod, or growing any that asks to. It returns a version by which the watch shows every Binding that was stored.
func (f *fence) settleUnrecorded(ctx context.Context) (settled ledger.Version, err error) {
	deadline := time.Now().Add(f.grace)
	var waiting []types.NamespacedName
	if err := f.eachPod(ctx, livePods, func(pod *corev1.Pod) {
		unbound := pod.Spec.NodeName == "" && len(pod.Spec.SchedulingGates) == 0
		if metav1.HasAnnotation(pod.ObjectMeta, share.LimitsAnnotation) && (unbound || ledger.NewPod(pod).Resize != nil) {
			waiting = append(waiting, client.ObjectKeyFromObject(pod))
		}
	}); err != nil {
		return 0, err
	}
	// A pod that refuses the write must not stop the others for good, so its Binding is waited out.
	for waiting = f.bumpAll(ctx, waiting); len(waiting) > 0 && time.Now().Before(deadline); waiting = f.bumpAll(ctx, waiting) {
		time.Sleep(f.grace / 10)
	}
	if len(waiting) > 0 {
		log.FromContext(ctx).Info("Taking over, though some waiting pods refuse every write", "count", len(waiting), "first", waiting[0].String())
	}
	err = f.eachPod(ctx, livePods, func(pod *corev1.Pod) { settled = max(settled, ledger.ParseVersion(pod.ResourceVersion)) })
	return settled, err
}

// bumpAll bumps the resource version of each pod, and returns those for which that failed.
func (f *fence) bumpAll(ctx context.Context, pods []types.NamespacedName) (failed []types.NamespacedName) {
	errs := make([]error, len(pods))
	var group errgroup.Group
	group.SetLimit(writers)
	for i, pod := range pods {
		group.Go(func() error {
			errs[i] = client.IgnoreNotFound(bumpVersion(ctx, f.client, pod))
			return nil
		})
	}
	_ = group.Wait()
	for i, pod := range pods {
		if errs[i] != nil {
			failed = append(failed, pod)
		}
	}
	return failed
}

func (f *fence) eachPod(ctx context.Context, selector string, visit func(*corev1.Pod)) error {
	pods := pager.New(func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
		return f.client.CoreV1().Pods(metav1.NamespaceAll).List(ctx, options)
	})
	pods.PageBufferSize = 1
	return pods.EachListItem(ctx, metav1.ListOptions{FieldSelector: selector}, func(item runtime.Object) error {
		visit(item.(*corev1.Pod))
		return nil
	})
}
