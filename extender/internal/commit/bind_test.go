package commit

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	extenderv1 "k8s.io/kube-scheduler/extender/v1"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/extender/internal/ledger"
)

// newHolder returns an extender that holds the Lease, and for which "pod" waits.
func newHolder(t *testing.T) (*fakeAPI, *testExtender) {
	api := newFakeAPI(t)
	e := api.newExtender()
	api.putPod("pod")
	e.takeOver()
	return api, e
}

func TestBindWritesTheCardsOnceAndKeepsThemUntilTheWatchShowsIt(t *testing.T) {
	api, e := newHolder(t)
	api.putPod("other")
	e.pauseWatch(true)
	if got := e.bindPod("pod"); got != "" {
		t.Fatal(got)
	}
	pod := api.pod("pod")
	if allocation, err := share.AllocationOf(pod.Annotations); err != nil || allocation == nil || pod.Spec.NodeName != "n" {
		t.Errorf("the pod is on node %q with allocation %v, %v", pod.Spec.NodeName, allocation, err)
	}
	if got := e.bindPod("other"); !strings.Contains(got, "no longer fits") {
		t.Errorf("binding to a reserved card answered %q", got)
	}
	e.pauseWatch(false)
	if got := e.bindPod("pod"); got != "" || api.count(bindPod) != 1 || e.ledger.Assumed("pod") != nil {
		t.Errorf("binding again answered %q, after %d Bindings and with %v assumed", got, api.count(bindPod), e.ledger.Assumed("pod"))
	}
}

func TestOnlyAClearRefusalEndsAReservation(t *testing.T) {
	for name, tc := range map[string]struct {
		answer error
		kept   bool
	}{
		"forbidden":  {answer: apierrors.NewForbidden(podResource, "pod", errors.New("by a policy"))},
		"not found":  {answer: apierrors.NewNotFound(podResource, "pod")},
		"throttled":  {answer: apierrors.NewTooManyRequests("slow down", 1)},
		"a timeout":  {answer: apierrors.NewTimeoutError("too slow", 1), kept: true},
		"a fault":    {answer: apierrors.NewInternalError(errors.New("etcd")), kept: true},
		"a conflict": {answer: apierrors.NewConflict(podResource, "pod", errors.New("etcd timed out")), kept: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			api, e := newHolder(t)
			api.failNext(bindPod, tc.answer)
			if got := e.bindPod("pod"); got == "" || api.count(bindPod) != 1 {
				t.Errorf("bind sent %d Bindings and answered %q", api.count(bindPod), got)
			}
			if kept, queued := e.ledger.Assumed("pod") != nil, e.unsettled.Len() > 0; kept != tc.kept || queued != tc.kept {
				t.Errorf("the reservation is kept: %v, and queued to be settled: %v", kept, queued)
			}
		})
	}
}

func TestABindingWithAnUnknownOutcomeIsSettledEitherWay(t *testing.T) {
	for name, storedFirst := range map[string]bool{"it arrives before the bump": true, "it arrives after the bump": false} {
		t.Run(name, func(t *testing.T) {
			api, e := newHolder(t)
			inFlight := make(chan func() error, 1)
			api.onNext(bindPod, func(serve func() error) error {
				inFlight <- serve
				return apierrors.NewTimeoutError("too slow", 0)
			})
			e.bindPod("pod")
			arrive := <-inFlight

			api.failNext(patchPod, apierrors.NewServiceUnavailable("etcd is down"))
			if e.settleNext(t.Context()); e.ledger.Assumed("pod") == nil {
				t.Fatal("the reservation ended while its Binding could still be stored")
			}
			if storedFirst {
				if err := arrive(); err != nil {
					t.Fatal(err)
				}
			}
			e.settleNext(t.Context())
			if err := arrive(); !apierrors.IsConflict(err) {
				t.Errorf("after settling, the Binding gave %v", err)
			}
			booked := e.ledger.Snapshot().Node("n").View.Cards()[0].Booked
			if e.ledger.Assumed("pod") != nil || (booked.MemoryMiB > 0) != storedFirst {
				t.Errorf("the card holds %+v, and %v is assumed", booked, e.ledger.Assumed("pod"))
			}
		})
	}
}

func TestAPodThatChangesUnderItsBinding(t *testing.T) {
	for name, tc := range map[string]struct {
		change             func(*corev1.Pod)
		wantNode, wantText string
	}{
		"is bound at its next version": {change: func(pod *corev1.Pod) { pod.Labels = map[string]string{"a": "b"} }, wantNode: "n"},
		"stays where another bound it": {change: func(pod *corev1.Pod) { pod.Spec.NodeName = "m" }, wantNode: "m", wantText: "already bound to node m"},
		"is left alone once it ends":   {change: func(pod *corev1.Pod) { pod.Status.Phase = corev1.PodFailed }, wantText: "has ended"},
	} {
		t.Run(name, func(t *testing.T) {
			api, e := newHolder(t)
			api.onNext(bindPod, func(serve func() error) error {
				api.putPod("pod", tc.change)
				return serve()
			})
			got := e.bindPod("pod")
			if node := api.pod("pod").Spec.NodeName; node != tc.wantNode || !strings.Contains(got, tc.wantText) || (got == "") != (tc.wantText == "") {
				t.Errorf("the pod is on node %q, and bind answered %q", node, got)
			}
		})
	}
}

func TestAPodThatTheWatchHasYetToShow(t *testing.T) {
	for name, tc := range map[string]struct {
		filtered, replaced bool
		wantReads          int
	}{
		"is bound as filter saw it":                {filtered: true},
		"is read if filter did not see it":         {wantReads: 1},
		"is not taken for another pod of its name": {replaced: true, wantReads: 1},
	} {
		t.Run(name, func(t *testing.T) {
			api, e := newHolder(t)
			e.pauseWatch(true)
			api.putPod("new")
			if tc.filtered {
				e.queue.Filter(ledger.NewPod(api.pod("new")), []string{"n"})
			}
			if tc.replaced {
				api.putPod("new", func(pod *corev1.Pod) { pod.UID = "another" })
			}
			got := e.bindPod("new")
			if bound := api.pod("new").Spec.NodeName != ""; bound == tc.replaced || bound != (got == "") || api.count(getPod) != tc.wantReads {
				t.Errorf("the pod is bound: %v, after %d reads, and bind answered %q", bound, api.count(getPod), got)
			}
		})
	}
}

func TestAPodWithNoShareIsBoundWithoutTheLease(t *testing.T) {
	api := newFakeAPI(t)
	e := api.newExtender()
	api.putPod("pod", func(pod *corev1.Pod) { clear(pod.Annotations) })
	if got := e.bindPod("pod"); got != "" || api.count(getLease) > 0 || api.pod("pod").Spec.NodeName != "n" {
		t.Errorf("bind read the Lease %d times and answered %q", api.count(getLease), got)
	}
}

func TestABindWritesTheLeaseWithoutReadingIt(t *testing.T) {
	api, e := newHolder(t)
	reads := api.count(getLease)
	if got := e.bindPod("pod"); got != "" || api.count(getLease) != reads {
		t.Errorf("bind read the Lease %d times and answered %q", api.count(getLease)-reads, got)
	}
}

func TestABindThatGetsNoTurnToWriteSendsNothingAndFreesItsCard(t *testing.T) {
	api, e := newHolder(t)
	if !e.sending.TryAcquire(maxSending) {
		t.Fatal("an idle extender has a write under way")
	}
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	err := e.Bind(ctx, &extenderv1.ExtenderBindingArgs{PodNamespace: "team", PodName: "pod", PodUID: "pod", Node: "n"})
	if !errors.Is(err, context.DeadlineExceeded) || api.count(bindPod) > 0 || e.ledger.Assumed("pod") != nil {
		t.Errorf("bind answered %v, after %d Bindings and with %v assumed", err, api.count(bindPod), e.ledger.Assumed("pod"))
	}
	e.sending.Release(1)
	if got := e.bindPod("pod"); got != "" || !e.sending.TryAcquire(1) {
		t.Errorf("bind answered %q, or kept its turn", got)
	}
}
