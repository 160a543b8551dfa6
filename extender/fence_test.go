package extender

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/gpuslice/gpuslice/api/share"
)

func briefly(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	t.Cleanup(cancel)
	return ctx
}

func TestATakeoverBumpsOnlyThePodsThatMayBeBinding(t *testing.T) {
	api := newFakeAPI(t)
	e := api.newExtender()
	api.putPod("waiting")
	api.putPod("bound", func(pod *corev1.Pod) { pod.Spec.NodeName = "n" })
	api.putPod("gated", func(pod *corev1.Pod) { pod.Spec.SchedulingGates = []corev1.PodSchedulingGate{{Name: "queue"}} })
	api.putPod("failed", func(pod *corev1.Pod) { pod.Status.Phase = corev1.PodFailed })
	api.putPod("plain", func(pod *corev1.Pod) { clear(pod.Annotations) })
	if first, second := e.takeOver(), e.takeOver(); first != second {
		t.Error("the holder took over from itself")
	}
	if api.count(patchPod) != 1 || api.pod("waiting").Annotations[share.WokenAnnotation] == "" {
		t.Errorf("%d pods were patched, want the waiting one alone", api.count(patchPod))
	}
}

func TestATakeoverThatFailsGivesNoRightToBind(t *testing.T) {
	for _, request := range []string{getLease, createLease, listPods, patchPod} {
		t.Run(request, func(t *testing.T) {
			api := newFakeAPI(t)
			e := api.newExtender()
			api.putPod("pod")
			api.failNext(request, apierrors.NewServiceUnavailable("etcd is down"))
			if got := e.bindPod("pod"); !strings.Contains(got, "etcd is down") || api.count(bindPod) > 0 {
				t.Errorf("bind sent %d Bindings and answered %q", api.count(bindPod), got)
			}
			if got := e.bindPod("pod"); got != "" {
				t.Errorf("the next bind answered %q", got)
			}
		})
	}
}

func TestWithNoWaitingPodThereIsNoTakeover(t *testing.T) {
	if _, err := newFakeAPI(t).newExtender().fence.acquire(t.Context()); !errors.Is(err, errNoWaitingPods) {
		t.Errorf("got %v", err)
	}
}

func TestANewHolderWaitsForItsWatchToShowEarlierBindings(t *testing.T) {
	api := newFakeAPI(t)
	old, next := api.newExtender(), api.newExtender()
	api.putPod("first")
	api.putPod("second")
	next.pauseWatch(true)
	if got := old.bindPod("first"); got != "" {
		t.Fatal(got)
	}
	if _, err := next.fence.acquire(briefly(t)); !errors.Is(err, context.DeadlineExceeded) {
		t.Fatalf("with its watch behind, the takeover gave %v", err)
	}
	next.pauseWatch(false)
	if got := next.bindPod("second"); !strings.Contains(got, "no longer fits") {
		t.Errorf("binding to a full card answered %q", got)
	}
}

func TestABindingThatArrivesAfterATakeoverIsNotStored(t *testing.T) {
	api := newFakeAPI(t)
	old, next := api.newExtender(), api.newExtender()
	api.putPod("late")
	api.putPod("second")
	api.onNext(bindPod, func(serve func() error) error {
		if got := next.bindPod("second"); got != "" {
			t.Errorf("the new holder answered %q", got)
		}
		return serve()
	})
	if got := old.bindPod("late"); got == "" || api.pod("late").Spec.NodeName != "" {
		t.Errorf("the late Binding overbooked the card, and bind answered %q", got)
	}
}

func TestAnExtenderThatLostTheLeaseSendsNothingAndBacksOff(t *testing.T) {
	for name, lose := range map[string]func(api *fakeAPI, other *testExtender){
		"to another extender": func(_ *fakeAPI, other *testExtender) { other.takeOver() },
		"by its deletion": func(api *fakeAPI, _ *testExtender) {
			api.failNext(getLease, apierrors.NewNotFound(leaseResource, "lease"))
		},
	} {
		t.Run(name, func(t *testing.T) {
			api := newFakeAPI(t)
			e, other := api.newExtender(), api.newExtender()
			api.putPod("pod")
			e.takeOver()
			lose(api, other)
			if got := e.bindPod("pod"); got != errLeaseLost.Error() || api.count(bindPod) > 0 || e.ledger.Assumed("pod") != nil {
				t.Errorf("bind sent %d Bindings, kept %v and answered %q", api.count(bindPod), e.ledger.Assumed("pod"), got)
			}
			if _, err := e.fence.acquire(briefly(t)); !errors.Is(err, errLeaseLost) {
				t.Errorf("during the backoff, acquire gave %v", err)
			}
			e.fence.term.Store(&term{lostAt: time.Now().Add(-2 * acquireBackoff)})
			if got := e.bindPod("pod"); got != "" {
				t.Errorf("after the backoff, bind answered %q", got)
			}
		})
	}
}

func TestALeaseThatCannotBeReadStopsTheBindingAndIsKept(t *testing.T) {
	api := newFakeAPI(t)
	e := api.newExtender()
	api.putPod("pod")
	term := e.takeOver()
	api.failNext(getLease, apierrors.NewServiceUnavailable("etcd is down"))
	if got := e.bindPod("pod"); !strings.Contains(got, "reading Lease") || api.count(bindPod) > 0 || e.fence.term.Load() != term {
		t.Errorf("bind sent %d Bindings and answered %q, and the term is %+v", api.count(bindPod), got, e.fence.term.Load())
	}
}

func TestAConfirmationNeverUsesAReadThatBeganBeforeIt(t *testing.T) {
	api := newFakeAPI(t)
	old, next := api.newExtender(), api.newExtender()
	api.putPod("pod")
	term := old.takeOver()
	answered, release, done := make(chan struct{}), make(chan struct{}), make(chan error)
	api.onNext(getLease, func(serve func() error) error {
		err := serve()
		close(answered)
		<-release
		return err
	})
	go func() { done <- old.fence.confirm(t.Context(), term) }()
	<-answered
	next.takeOver()
	ctx, cancel := context.WithTimeout(t.Context(), requestTimeout/2)
	defer cancel()
	if err := old.fence.confirm(ctx, term); !errors.Is(err, errLeaseLost) {
		t.Errorf("after the takeover, confirm gave %v", err)
	}
	close(release)
	if err := <-done; err != nil {
		t.Errorf("before the takeover, confirm gave %v", err)
	}
}

func TestAnIdleExtenderNoticesATakeover(t *testing.T) {
	api := newFakeAPI(t)
	old, next := api.newExtender(), api.newExtender()
	api.putPod("pod")
	old.takeOver()
	next.takeOver()
	if old.fence.check(t.Context()); old.fence.term.Load().active() {
		t.Error("the extender still counts itself the holder")
	}
}
