package placement

import (
	"strings"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/e2e/internal/bookings"
	"github.com/gpuslice/gpuslice/e2e/internal/harness"
)

func TestTheBindingCarriesTheCard(t *testing.T) {
	t.Parallel()
	p := newPool(t, 1, t4MiB)
	pod := p.pod("quarter", bookings.Part(250))
	p.place(pod)

	uuid := p.nodes[0].Cards[0].UUID
	want := map[string]string{
		share.AllocationAnnotation:          `{"version":1,"containers":[{"name":"main","cards":[{"uuid":"` + uuid + `","memoryMiB":3727,"computeMilli":250}]}]}`,
		share.DevicesPrefix + "main":        uuid,
		share.MemoryMiBPrefix + "main":      "3727",
		share.MemoryFractionPrefix + "main": "0.18430989",
	}
	for key, value := range want {
		if diff := cmp.Diff(value, pod.Annotations[key]); diff != "" {
			t.Errorf("annotation %s (-want +got):\n%s", key, diff)
		}
	}
}

func TestABurstFillsEachCardAndNoMore(t *testing.T) {
	t.Parallel()
	// The node's totals would hold thirteen.
	p := newPool(t, 1, t4MiB, t4MiB, t4MiB, t4MiB)
	harness.Must(t, p.send("third-", 14, bookings.Part(300)))
	p.settle(12)
}

func TestALargeShareGoesToTheLargeCardOrIsToldTheLargestFree(t *testing.T) {
	t.Parallel()
	p := newPool(t, 1, 10_000, 20_000)
	huge := p.pod("huge", bookings.Memory(25_000))
	harness.Create(t, huge)
	awaitRefusal(t, huge, "the largest is 20000 MiB")

	large := p.pod("large", bookings.Memory(15_000))
	p.place(large)
	if got, want := cardOf(large), p.nodes[0].Cards[1].UUID; got != want {
		t.Errorf("15000 MiB went to %s, want %s", got, want)
	}
	late := p.pod("late", bookings.Memory(12_000))
	harness.Create(t, late)
	awaitRefusal(t, late, "no card has 12000 MiB of memory free")
}

func TestAContainerGetsSeveralCardsThatAreNotCordoned(t *testing.T) {
	t.Parallel()
	p := newPool(t, 1, t4MiB, t4MiB, t4MiB)
	p.cordon(0, 0, 1, 2)
	p.known("cards are cordoned")
	p.cordon(0, 1)
	pair := bookings.Part(500)
	pair.Cards = 2
	pod := p.pod("pair", pair)
	p.place(pod)
	if got, want := cardOf(pod), p.nodes[0].Cards[0].UUID+","+p.nodes[0].Cards[2].UUID; got != want {
		t.Errorf("the pod got %s, want %s", got, want)
	}
}

func TestAPodThatFailsBeforeItStartsFreesItsCard(t *testing.T) {
	t.Parallel()
	p := newPool(t, 1, t4MiB)
	first := p.pod("first", bookings.Part(1000))
	p.place(first)
	bound := client.MergeFrom(first.DeepCopy())
	first.Status.Phase = corev1.PodFailed
	harness.Must(t, harness.Cluster.Client.Status().Patch(t.Context(), first, bound))
	p.place(p.pod("second", bookings.Part(1000)))
	p.audit()
}

func TestAShareThatMissedAdmissionIsRefusedWithTheFix(t *testing.T) {
	t.Parallel()
	p := newPool(t, 1, t4MiB)
	pod := p.pod("unadmitted", bookings.Part(250))
	pod.Annotations = nil
	harness.Create(t, pod)
	awaitRefusal(t, pod, "check that the gpuslice webhook runs")
}

func TestAPodWithNoShareIsBoundWithNoCard(t *testing.T) {
	t.Parallel()
	p := newPool(t, 1)
	pod := p.pod("plain", share.Share{})
	p.place(pod)
	for key := range pod.Annotations {
		if strings.Contains(key, "gpuslice.dev") {
			t.Errorf("the pod has the annotation %s", key)
		}
	}
}

func TestOneProfilePacksAndTheOtherSpreads(t *testing.T) {
	// Packing keeps room for the pods that it has seen, so it must forget those of other tests.
	stop(t, syscall.SIGTERM, "extender-0")
	harness.Must(t, harness.Cluster.Resume("extender-0"))
	for profile, wantCards := range map[string]int{share.ProfilePack: 1, share.ProfileSpread: 4} {
		t.Run(profile, func(t *testing.T) {
			p := newPool(t, 2, t4MiB, t4MiB)
			p.known("no card has")
			for _, name := range []string{"a", "b", "c", "d"} {
				pod := p.pod(name, bookings.Part(250))
				pod.Spec.SchedulerName = profile
				p.place(pod)
			}
			if _, booked := p.audit(); len(booked) != wantCards {
				t.Errorf("four quarters took %v, want %d cards", booked, wantCards)
			}
		})
	}
}

func onNodes(names ...string) corev1.NodeSelectorTerm {
	return corev1.NodeSelectorTerm{MatchExpressions: []corev1.NodeSelectorRequirement{
		{Key: corev1.LabelHostname, Operator: corev1.NodeSelectorOpIn, Values: names},
	}}
}

func TestAPodsOwnPreferencesWinOverPacking(t *testing.T) {
	t.Parallel()
	p := newPool(t, 3, t4MiB)
	p.known("no card has")
	preferring := func(name string, nodes ...string) *corev1.Pod {
		pod := p.pod(name, bookings.Part(250))
		pod.Labels = map[string]string{"app": "preferring"}
		pod.Spec.Affinity = &corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{
			PreferredDuringSchedulingIgnoredDuringExecution: []corev1.PreferredSchedulingTerm{{Weight: 1, Preference: onNodes(nodes...)}},
		}}
		return pod
	}
	empty, second, third := p.nodes[0].Name, p.nodes[1].Name, p.nodes[2].Name
	opener, against, among := preferring("opener", third), preferring("against", second), preferring("among", empty, third)
	// The ledger knows nothing of pod affinity, so here the scheduler must overrule it.
	apart := p.pod("apart", bookings.Part(250))
	apart.Spec.Affinity = &corev1.Affinity{PodAntiAffinity: &corev1.PodAntiAffinity{
		PreferredDuringSchedulingIgnoredDuringExecution: []corev1.WeightedPodAffinityTerm{{Weight: 1, PodAffinityTerm: corev1.PodAffinityTerm{
			TopologyKey: corev1.LabelHostname, LabelSelector: selecting("preferring"),
		}}},
	}}
	p.place(opener, against, among, apart)

	got := []string{opener.Spec.NodeName, against.Spec.NodeName, among.Spec.NodeName, apart.Spec.NodeName}
	if diff := cmp.Diff([]string{third, second, third, empty}, got); diff != "" {
		t.Errorf("nodes (-want +got):\n%s", diff)
	}
}
