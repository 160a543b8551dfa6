package roster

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

func newRoster(pods ...*corev1.Pod) *Roster {
	r := New()
	r.SetCard(card, 1000)
	for _, p := range pods {
		r.Observe(p)
	}
	return r
}

// admit creates a pod's first container, with no time to wait for the watch.
func admit(r *Roster, p *corev1.Pod) error {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return r.Admit(ctx, Container{Pod: fromObject(p), ID: p.Name, Name: "c0"})
}

func expect(t *testing.T, err error, want string) {
	t.Helper()
	if (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
		t.Errorf("got the error %v, want %q", err, want)
	}
}

func TestTheLastCheck(t *testing.T) {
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
	} {
		t.Run(name, func(t *testing.T) {
			old := pod("old", share.Use{MemoryMiB: 600, ComputeMilli: 500})
			r := newRoster(old, tc.pod)
			expect(t, admit(r, old), "")
			expect(t, admit(r, tc.pod), tc.want)
		})
	}
}

func TestAPodHoldsItsCardBetweenRestartsAndUntilItEnds(t *testing.T) {
	old, next := pod("old", mib(600)), pod("next", mib(600))
	r := newRoster(old, next)
	expect(t, admit(r, old), "")
	r.Stopped("old", "old")
	expect(t, admit(r, next), "overbook")
	expect(t, admit(r, old), "")
	old.Status.Phase = corev1.PodSucceeded
	r.Observe(old)
	expect(t, admit(r, next), "")
}

func TestAContainerThatFailedToStartHoldsNothingOnceItsPodIsGone(t *testing.T) {
	failed, next := pod("failed", mib(1000)), pod("next", mib(1000))
	r := newRoster(failed, next)
	expect(t, admit(r, failed), "")
	failed.Status.Phase = corev1.PodFailed
	r.Observe(started(failed, 1))
	r.Forget("failed")
	expect(t, admit(r, next), "")
}

func TestAPodDeletedByForceIsHeldUntilItsContainerStops(t *testing.T) {
	old, next := pod("old", mib(600)), pod("next", mib(600))
	r := newRoster(old, next)
	expect(t, admit(r, old), "")
	r.Forget("old")
	if claim, _ := r.Claim("old", "old", card); claim.MemoryMiB != 600 {
		t.Errorf("its limit is %d MiB, want 600", claim.MemoryMiB)
	}
	expect(t, admit(r, next), "overbook")
	r.Stopped("old", "old")
	expect(t, admit(r, next), "")
}

func TestAContainerAheadOfTheWatch(t *testing.T) {
	old, next := pod("old", mib(600)), pod("next", mib(600))
	r := newRoster(old)
	expect(t, admit(r, old), "")
	expect(t, admit(r, next), "overbook")

	t.Run("waits for the watch", func(t *testing.T) {
		verdict := make(chan error)
		go func() { verdict <- r.Admit(t.Context(), Container{Pod: fromObject(next), ID: "next", Name: "c0"}) }()
		old.Status.Phase = corev1.PodFailed
		r.Observe(old)
		r.Observe(next)
		expect(t, <-verdict, "")
	})
	t.Run("or is judged by what runs", func(t *testing.T) {
		r.Stopped("next", "next")
		expect(t, admit(r, pod("unseen", mib(600))), "")
	})
}

func TestWithoutNRITheNewcomerLoses(t *testing.T) {
	r := newRoster(started(pod("a-new", mib(600)), 200), started(pod("b-old", mib(600)), 100))
	newcomer, _ := r.Claim("a-new", "a-new", card)
	expect(t, newcomer.Refusal, "overbook")
	resident, _ := r.Claim("b-old", "b-old", card)
	expect(t, resident.Refusal, "")
}

func TestClaims(t *testing.T) {
	p := started(pod("p", mib(100), mib(300)), 1)
	p.Status.ContainerStatuses = append(p.Status.ContainerStatuses, corev1.ContainerStatus{Name: "proxy", ContainerID: "cri-o://proxy"})
	r := newRoster(p)
	for name, tc := range map[string]struct{ pod, container, card, want string }{
		"a named container":              {"p", "p", card, "c0 100"},
		"one whose name is not yet seen": {"p", "fresh", card, "c1 300"},
		"a card that it was not given":   {"p", "p", "GPU-1", "c0 0"},
		"a sidecar":                      {"p", "proxy", card, "none"},
		"a pod with no share":            {"q", "q", card, "none"},
	} {
		got := "none"
		if claim, found := r.Claim(tc.pod, tc.container, tc.card); found {
			got = fmt.Sprint(claim.Container, " ", claim.MemoryMiB)
		}
		if got != tc.want {
			t.Errorf("%s: got %s, want %s", name, got, tc.want)
		}
	}
}

func TestTheCheckpointStandsInUntilTheAPIServerAnswers(t *testing.T) {
	file := filepath.Join(t.TempDir(), "roster.json")
	stays, goes := started(pod("stays", mib(100)), time.Now().Unix()), pod("goes", mib(200))
	before, after := newRoster(stays, goes), newRoster()
	expect(t, after.Load(file), "")
	expect(t, before.Save(file), "")
	expect(t, after.Load(file), "")
	if diff := cmp.Diff(before.Pod("goes"), after.Pod("goes"), cmp.AllowUnexported(share.Fraction{})); diff != "" {
		t.Errorf("(-saved +loaded):\n%s", diff)
	}
	after.Observe(stays)
	after.MarkSynced()
	if after.Pod("stays") == nil || after.Pod("goes") != nil {
		t.Errorf("after the sync the roster holds %v", after.Members())
	}

	for text, want := range map[string]string{`{"version":2}`: "version is 2", `{"vers`: "unexpected end", `{"version":1,"pods":{"a":null,"b":{}}}`: ""} {
		expect(t, os.WriteFile(file, []byte(text), 0o600), "")
		expect(t, New().Load(file), want)
	}
}

func TestNothingIsKilledForAPodThatOnlyTheCheckpointKnows(t *testing.T) {
	file := filepath.Join(t.TempDir(), "roster.json")
	gone := pod("gone", mib(600))
	before, after := newRoster(gone), newRoster()
	expect(t, admit(before, gone), "")
	expect(t, before.Save(file), "")
	expect(t, after.Load(file), "")

	after.Observe(started(pod("successor", mib(600)), 200))
	claim, _ := after.Claim("successor", "successor", card)
	expect(t, claim.Refusal, "")

	after.Observe(gone)
	claim, _ = after.Claim("successor", "successor", card)
	expect(t, claim.Refusal, "overbook")
}
