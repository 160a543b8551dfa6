package podstore

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/gpuslice/gpuslice/api/share"
)

const card = "GPU-0"

// pod returns a bound pod whose containers, c0 and on, each have that much of the card.
func pod(name string, uses ...share.Use) *corev1.Pod {
	p := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: name, UID: types.UID(name), Annotations: map[string]string{}}}
	var limits share.Limits
	var allocation share.Allocation
	for i, use := range uses {
		container := fmt.Sprint("c", i)
		p.Spec.Containers = append(p.Spec.Containers, corev1.Container{Name: container})
		limits.Containers = append(limits.Containers, share.ContainerLimits{Name: container, Share: share.Share{Cards: 1, MemoryMiB: use.MemoryMiB}})
		allocation.Containers = append(allocation.Containers, share.ContainerAllocation{Name: container, Cards: []share.Grant{{UUID: card, Use: use}}})
	}
	p.Annotations[share.LimitsAnnotation], _ = limits.Encode()
	p.Annotations[share.AllocationAnnotation], _ = allocation.Encode()
	return p
}

func mib(n int64) share.Use { return share.Use{MemoryMiB: n} }

func started(p *corev1.Pod, at int64) *corev1.Pod {
	p.Status.StartTime = new(metav1.Unix(at, 0))
	p.Status.ContainerStatuses = []corev1.ContainerStatus{{Name: "c0", ContainerID: "containerd://" + p.Name}}
	return p
}

func newStore(pods ...*corev1.Pod) *Store {
	store := New()
	store.SetCard(card, 1000)
	for _, p := range pods {
		store.Observe(p)
	}
	return store
}

// admit creates a pod's first container, with no time to wait for the watch.
func admit(store *Store, p *corev1.Pod) error {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return store.Admit(ctx, Container{Pod: fromObject(p), ID: p.Name, Name: "c0"})
}

func expect(t *testing.T, err error, want string) {
	t.Helper()
	if (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
		t.Errorf("got the error %v, want %q", err, want)
	}
}

func TestAdmitRefusesWhatWouldOverbookACard(t *testing.T) {
	edit := func(change func(*corev1.Pod)) *corev1.Pod {
		p := pod("new", mib(400))
		change(p)
		return p
	}
	for name, tc := range map[string]struct {
		pod  *corev1.Pod
		want string
	}{
		"an exact fit":            {pod("new", share.Use{MemoryMiB: 400, ComputeMilli: 500}), ""},
		"a MiB too many":          {pod("new", mib(401)), "given 401 MiB, and other pods hold 600 of 1000 MiB"},
		"too much compute":        {pod("new", share.Use{MemoryMiB: 1, ComputeMilli: 505}), "given 50.5% of its compute, and other pods hold 50%"},
		"two containers together": {pod("new", mib(300), mib(300)), "given 600 MiB"},
		"an init container counts by its peak": {edit(func(p *corev1.Pod) {
			*p = *pod("new", mib(300), mib(400))
			p.Spec.InitContainers, p.Spec.Containers = p.Spec.Containers[:1], p.Spec.Containers[1:]
		}), ""},
		"no allocation": {edit(func(p *corev1.Pod) { delete(p.Annotations, share.AllocationAnnotation) }), "gave it no card"},
		"another node's card": {edit(func(p *corev1.Pod) {
			p.Annotations[share.AllocationAnnotation] = strings.Replace(p.Annotations[share.AllocationAnnotation], card, "GPU-9", 1)
		}), "card GPU-9, but the node agent finds no such card"},
		"a later format": {edit(func(p *corev1.Pod) { p.Annotations[share.LimitsAnnotation] = `{"version":2}` }), "version is 2"},
		"past the webhook": {edit(func(p *corev1.Pod) {
			p.Annotations = nil
			p.Spec.Containers[0].Resources.Limits = corev1.ResourceList{share.ResourceCompute: resource.MustParse("25")}
		}), "webhook did not admit the pod"},
		"past the webhook, by annotation": {edit(func(p *corev1.Pod) {
			p.Annotations = map[string]string{share.GPUAnnotation: "0.5"}
		}), "webhook did not admit the pod"},
	} {
		t.Run(name, func(t *testing.T) {
			old := pod("old", share.Use{MemoryMiB: 600, ComputeMilli: 500})
			store := newStore(old, tc.pod)
			expect(t, admit(store, old), "")
			expect(t, admit(store, tc.pod), tc.want)
		})
	}
}

func TestAPodHoldsItsCardBetweenRestartsAndUntilItEnds(t *testing.T) {
	old, next := pod("old", mib(600)), pod("next", mib(600))
	store := newStore(old, next)
	expect(t, admit(store, old), "")
	store.Stopped("old", "old")
	expect(t, admit(store, next), "overbook")
	expect(t, admit(store, old), "")
	old.Status.Phase = corev1.PodSucceeded
	store.Observe(old)
	expect(t, admit(store, next), "")
}

func TestAContainerThatFailedToStartHoldsNothingOnceItsPodIsGone(t *testing.T) {
	failed, next := pod("failed", mib(1000)), pod("next", mib(1000))
	store := newStore(failed, next)
	expect(t, admit(store, failed), "")
	failed.Status.Phase = corev1.PodFailed
	store.Observe(started(failed, 1))
	store.Forget("failed")
	expect(t, admit(store, next), "")
}

func TestAPodDeletedByForceIsHeldUntilItsContainerStops(t *testing.T) {
	old, next := pod("old", mib(600)), pod("next", mib(600))
	store := newStore(old, next)
	expect(t, admit(store, old), "")
	store.Forget("old")
	if assignment, _ := store.Snapshot().Assignment("old", "old", card); assignment.MemoryMiB != 600 {
		t.Errorf("its limit is %d MiB, want 600", assignment.MemoryMiB)
	}
	expect(t, admit(store, next), "overbook")
	store.Stopped("old", "old")
	expect(t, admit(store, next), "")
}

func TestAContainerAheadOfTheWatch(t *testing.T) {
	old, next := pod("old", mib(600)), pod("next", mib(600))
	store := newStore(old)
	expect(t, admit(store, old), "")
	expect(t, admit(store, next), "overbook")

	t.Run("waits for the watch", func(t *testing.T) {
		verdict := make(chan error)
		go func() { verdict <- store.Admit(t.Context(), Container{Pod: fromObject(next), ID: "next", Name: "c0"}) }()
		old.Status.Phase = corev1.PodFailed
		store.Observe(old)
		store.Observe(next)
		expect(t, <-verdict, "")
	})
	t.Run("or is judged by what runs", func(t *testing.T) {
		store.Stopped("next", "next")
		expect(t, admit(store, pod("unseen", mib(600))), "")
	})
}

func TestWithoutNRITheNewcomerLoses(t *testing.T) {
	store := newStore(started(pod("a-new", mib(600)), 200), started(pod("b-old", mib(600)), 100))
	store.MarkSynced()
	newcomer, _ := store.Snapshot().Assignment("a-new", "a-new", card)
	expect(t, newcomer.Refusal, "overbook")
	resident, _ := store.Snapshot().Assignment("b-old", "b-old", card)
	expect(t, resident.Refusal, "")
}

func TestAssignments(t *testing.T) {
	p := started(pod("p", mib(100), mib(300)), 1)
	p.Status.ContainerStatuses = append(p.Status.ContainerStatuses, corev1.ContainerStatus{Name: "proxy", ContainerID: "cri-o://proxy"})
	store := newStore(p)
	for name, tc := range map[string]struct{ pod, container, card, want string }{
		"a named container":              {"p", "p", card, "c0 100"},
		"one whose name is not yet seen": {"p", "fresh", card, "c1 300"},
		"a card that it was not given":   {"p", "p", "GPU-1", "c0 0"},
		"a sidecar":                      {"p", "proxy", card, "none"},
		"a pod with no share":            {"q", "q", card, "none"},
	} {
		got := "none"
		if assignment, found := store.Snapshot().Assignment(tc.pod, tc.container, tc.card); found {
			got = fmt.Sprint(assignment.Container, " ", assignment.MemoryMiB)
		}
		if got != tc.want {
			t.Errorf("%s: got %s, want %s", name, got, tc.want)
		}
	}
}

func TestTheCheckpointStandsInUntilTheAPIServerAnswers(t *testing.T) {
	file := filepath.Join(t.TempDir(), "pods.json")
	stays, goes := started(pod("stays", mib(100)), time.Now().Unix()), pod("goes", mib(200))
	before, after := newStore(stays, goes), newStore()
	expect(t, after.Load(file), "")
	expect(t, before.Snapshot().Save(file), "")
	expect(t, after.Load(file), "")
	if diff := cmp.Diff(before.Snapshot().Pod("goes"), after.Snapshot().Pod("goes"), cmp.AllowUnexported(share.Fraction{})); diff != "" {
		t.Errorf("(-saved +loaded):\n%s", diff)
	}
	after.Observe(stays)
	after.MarkSynced()
	if after.Snapshot().Pod("stays") == nil || after.Snapshot().Pod("goes") != nil {
		t.Errorf("after the sync the store holds %v", after.Snapshot().List())
	}

	for text, want := range map[string]string{`{"version":2}`: "version is 2", `{"vers`: "unexpected end", `{"version":1,"pods":{"a":null,"b":{}}}`: ""} {
		expect(t, os.WriteFile(file, []byte(text), 0o600), "")
		expect(t, New().Load(file), want)
	}
}

func TestNothingIsKilledForAPodThatOnlyTheCheckpointKnows(t *testing.T) {
	file := filepath.Join(t.TempDir(), "pods.json")
	gone := pod("gone", mib(600))
	before, after := newStore(gone), newStore()
	expect(t, admit(before, gone), "")
	expect(t, before.Snapshot().Save(file), "")
	expect(t, after.Load(file), "")

	after.Observe(started(pod("successor", mib(600)), 200))
	assignment, _ := after.Snapshot().Assignment("successor", "successor", card)
	expect(t, assignment.Refusal, "")

	after.Observe(gone)
	assignment, _ = after.Snapshot().Assignment("successor", "successor", card)
	expect(t, assignment.Refusal, "overbook")
}

func TestASnapshotNeverChanges(t *testing.T) {
	first, second := pod("first", mib(600)), pod("second", mib(600))
	store := newStore(first, second)
	before := store.Snapshot()
	// Asking about one pod must not admit it ahead of the other.
	before.Assignment("first", "first", card)
	expect(t, admit(store, second), "")
	store.Forget("first")

	assignment, found := before.Assignment("first", "first", card)
	if !found || assignment.Refusal != nil {
		t.Errorf("the earlier snapshot gives %+v", assignment)
	}
	select {
	case <-before.Outdated():
	default:
		t.Error("the earlier snapshot is not marked as outdated")
	}
}

func TestTheReleasedCheckpointIsRead(t *testing.T) {
	store := newStore()
	expect(t, store.Load("testdata/version1.json"), "")
	if got, _ := store.Snapshot().Assignment("old", "old", card); got.Container != "c0" || got.Use != mib(600) {
		t.Errorf("got %+v, want 600 MiB for c0", got)
	}
	next := pod("next", mib(600))
	store.Observe(next)
	expect(t, admit(store, next), "other pods hold 600")
}

func TestOnlyTheContainersThatUseTheBookingAreCurrent(t *testing.T) {
	for name, tc := range map[string]struct {
		status corev1.PodStatus
		want   []string
	}{
		"while the init container runs": {corev1.PodStatus{InitContainerStatuses: []corev1.ContainerStatus{
			{Name: "c0", State: corev1.ContainerState{Running: &corev1.ContainerStateRunning{}}},
		}}, []string{"c0"}},
		"after it":               {corev1.PodStatus{}, []string{"c1"}},
		"once the pod has ended": {corev1.PodStatus{Phase: corev1.PodSucceeded}, nil},
	} {
		p := pod("p", mib(300), mib(400))
		p.Spec.InitContainers, p.Spec.Containers, p.Status = p.Spec.Containers[:1], p.Spec.Containers[1:], tc.status
		if diff := cmp.Diff(tc.want, newStore(p).Snapshot().List()[0].Current); diff != "" {
			t.Errorf("%s (-want +got):\n%s", name, diff)
		}
	}
}
