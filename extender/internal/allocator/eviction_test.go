package allocator

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/extender/internal/ledger"
	"github.com/gpuslice/gpuslice/extender/internal/placement"
)

func cache(pod *corev1.Pod) { pod.Labels = map[string]string{"app": "cache", "tier": ""} }

func inNamespace(name string) option { return func(pod *corev1.Pod) { pod.Namespace = name } }

// besideCache requires a pod of app=cache on the same node.
func besideCache(edits ...func(*corev1.PodAffinityTerm)) option {
	term := corev1.PodAffinityTerm{TopologyKey: corev1.LabelHostname, LabelSelector: &metav1.LabelSelector{MatchLabels: map[string]string{"app": "cache"}}}
	for _, edit := range edits {
		edit(&term)
	}
	return func(pod *corev1.Pod) {
		pod.Spec.Affinity = &corev1.Affinity{PodAffinity: &corev1.PodAffinity{RequiredDuringSchedulingIgnoredDuringExecution: []corev1.PodAffinityTerm{term}}}
	}
}

func TestNoVictimIsAPodThatRequiredAffinityNeeds(t *testing.T) {
	high, peer := newPod("high", 600, on("n", 0), priority(5)), newPod("peer", 600, on("n", 1), cache)
	sharedNamespaces := func(term *corev1.PodAffinityTerm) {
		term.NamespaceSelector = &metav1.LabelSelector{MatchLabels: map[string]string{"shared": "true"}}
	}
	for name, tc := range map[string]struct {
		pods    []*corev1.Pod
		options []option
		// want is the victim, if there is one.
		want string
	}{
		"the only peer":             {pods: []*corev1.Pod{high, peer}},
		"a dearer pod that is none": {pods: []*corev1.Pod{newPod("dearer", 600, on("n", 0), priority(1)), peer}, want: "dearer"},
		"another peer stays":        {pods: []*corev1.Pod{high, peer, newPod("twin", 0, on("n"), cache)}, want: "peer"},
		"the other is terminating":  {pods: []*corev1.Pod{high, peer, newPod("twin", 0, on("n"), cache, terminating)}},
		"the other is elsewhere":    {pods: []*corev1.Pod{high, peer, newPod("twin", 0, on("m"), cache)}},
		"the other is another's":    {pods: []*corev1.Pod{high, peer, newPod("twin", 0, on("n"), cache, inNamespace("common"))}},
		"a selected namespace": {
			pods:    []*corev1.Pod{high, peer, newPod("twin", 0, on("n"), cache, inNamespace("common"))},
			options: []option{besideCache(sharedNamespaces)}, want: "peer",
		},
		"the pod becomes the first of its kind": {pods: []*corev1.Pod{high, peer}, options: []option{cache}, want: "peer"},
		"its kind remains elsewhere":            {pods: []*corev1.Pod{high, peer, newPod("twin", 0, on("m"), cache)}, options: []option{cache}},
		"an earlier preemptor needs it": {
			pods:    []*corev1.Pod{high, peer, newPod("earlier", 100, priority(5), nominated("n"), besideCache())},
			options: []option{func(pod *corev1.Pod) { pod.Spec.Affinity = nil }},
		},
	} {
		start := func(t *testing.T) (*fixture, *ledger.Pod) {
			f := newFixture(t)
			f.addNode("n", 1000, 1000)
			f.addNode("m")
			f.ledger.SetNamespace(ledger.NewNamespace(&corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: "common", Labels: map[string]string{"shared": "true"}}}))
			f.show(tc.pods...)
			f.show(newPod("plain", 0, on("n")))
			return f, f.store(newPod("urgent", 500, append([]option{priority(5), besideCache()}, tc.options...)...))
		}
		t.Run(name+", by the extender", func(t *testing.T) {
			f, pod := start(t)
			f.Hold(pod, []string{"n"})
			if f.clock.Step(preemptionDelay); tc.want != "" {
				f.wantNominations("wake urgent n " + tc.want)
				return
			}
			f.wantNominations("wake urgent")
			if reason := f.Hold(pod, []string{"n"}).Refusals["n"]; !strings.Contains(reason, "would break a required pod affinity") {
				t.Errorf("the reason is %q", reason)
			}
			f.clock.Step(preemptionBackoff)
			f.wantNominations()
		})
		t.Run(name+", by the scheduler", func(t *testing.T) {
			f, pod := start(t)
			want := placement.Victims{}
			if tc.want != "" {
				want = proposal("n", "plain", tc.want)
			}
			if got, _ := f.Preempt(pod, proposal("n", "plain")); !cmp.Equal(want, got) {
				t.Errorf("victims (-want +got):\n%s", cmp.Diff(want, got))
			}
		})
	}
}

func TestTheExtenderEvictsOnlyWhileThePodCanStillRun(t *testing.T) {
	for name, tc := range map[string]struct {
		meanwhile func(*fixture)
		offered   string
		want      []string
	}{
		"nothing has changed":            {meanwhile: func(*fixture) {}, offered: "n", want: []string{"low"}},
		"the scheduler refuses the node": {meanwhile: func(*fixture) {}, offered: "m"},
		"its peer is leaving":            {meanwhile: func(f *fixture) { f.show(newPod("peer", 0, on("n"), cache, terminating)) }, offered: "n"},
		"the card has shrunk":            {meanwhile: func(f *fixture) { f.addNode("n", 400) }, offered: "n"},
	} {
		t.Run(name, func(t *testing.T) {
			f, urgent := newFixture(t), newPod("urgent", 500, priority(1), besideCache())
			f.addNode("n", 1000)
			f.show(newPod("low", 600, on("n", 0)), newPod("peer", 0, on("n"), cache))
			f.wantEvictions(urgent, []string{"n"})
			f.clock.Step(preemptionDelay)
			f.wantNominations("wake urgent n low")
			tc.meanwhile(f)
			nominated("n")(urgent)
			if f.wantEvictions(urgent, []string{tc.offered}, tc.want...); tc.want == nil {
				f.wantNominations("withdraw urgent")
			}
		})
	}
}

func TestAVictimThatCannotBeEvictedIsSpared(t *testing.T) {
	f := newFixture(t)
	f.addNode("n", 1000, 1000)
	f.show(newPod("protected", 600, on("n", 0)), newPod("dearer", 600, on("n", 1), priority(1)))
	f.Spare(f.ledger.Pod("protected"))
	f.Hold(f.store(newPod("urgent", 600, priority(2))), []string{"n"})
	f.clock.Step(preemptionDelay)
	f.wantNominations("wake urgent n dearer")
}

func TestTheSchedulersVictimsAreSparedOnlyIfTheTotalsAllow(t *testing.T) {
	f := newFixture(t)
	f.addNode("n", 1000, 1000)
	f.show(newPod("a0", 1000, on("n", 0)), newPod("a1", 100, on("n", 1), cpu("4")), newPod("e1", 900, on("n", 1), priority(5)),
		newPod("nominee", 0, cpu("4"), priority(5), nominated("n")))
	got, _ := f.Preempt(f.store(newPod("urgent", 1000, priority(5), cpu("1"))), proposal("n", "a1"))
	if diff := cmp.Diff(proposal("n", "a0", "a1"), got); diff != "" {
		t.Errorf("victims (-want +got):\n%s", diff)
	}
}

func TestRoomIsKeptFromTheMomentThatVictimsAreChosenAndNoCardIsCalledOverbooked(t *testing.T) {
	f, urgent := newFixture(t), newPod("urgent", 1000, priority(5))
	f.addNode("n", 1000)
	f.show(newPod("low", 600, on("n", 0)), urgent)
	check := func(when string) {
		if reason := f.refusal("n", 100); !strings.Contains(reason, "room is kept") || strings.Contains(reason, "overbooked") {
			t.Errorf("%s, a small pod is told %q", when, reason)
		}
	}
	f.Preempt(ledger.NewPod(urgent), proposal("n", "low"))
	check("before the watch shows the preemption")
	nominated("n")(urgent)
	f.show(newPod("low", 600, on("n", 0), terminating))
	f.wantEvictions(urgent, []string{"n"})
	check("after the scheduler has tried the preemptor again")
	f.clock.Step(holdTime + 1)
	f.wantNominations()
	check("after the hold has expired")
}

// crowded returns nodes of 8 cards with 12 pods on each, a preemptor of 8 containers, and the scheduler's victims.
func crowded(f *fixture, nodes int) (*ledger.Pod, placement.Victims) {
	proposed := placement.Victims{}
	for n := range nodes {
		node := fmt.Sprint("node-", n)
		f.addNode(node, slices.Repeat([]int64{15_000}, 8)...)
		for i := range 96 {
			f.show(newPod(fmt.Sprint(node, "-", i), 1000+int64(i*7+n)%240, on(node, i%8)))
		}
		proposed[node] = proposal(node, node+"-0")[node]
	}
	var record share.Limits
	for i := range 8 {
		record.Containers = append(record.Containers, share.ContainerLimits{Name: fmt.Sprint("c", i), Share: share.Share{Cards: 1, MemoryMiB: 7600 + 100*int64(i)}})
	}
	return f.store(newPod("large", 0, limits(record), priority(1))), proposed
}

func TestALargePreemptorGetsAPlanThoughTheSearchIsCutShort(t *testing.T) {
	f := newFixture(t)
	pod, proposed := crowded(f, 100)
	_, hold := f.Preempt(pod, proposed)
	if hold == nil {
		t.Fatal("no victims were found")
	}
	node := f.ledger.Snapshot().Node(hold.Node)
	for i, victim := range hold.Victims {
		if _, err := f.evaluator.Place(pod, node, slices.Delete(slices.Clone(hold.Victims), i, i+1)...); err == nil {
			t.Errorf("victim %s is not needed", victim.Name)
		}
	}
}

func BenchmarkPreemptForALargePod(b *testing.B) {
	for _, nodes := range []int{1, 100, 500} {
		b.Run(fmt.Sprint("nodes=", nodes), func(b *testing.B) {
			f := newFixture(b)
			pod, proposed := crowded(f, nodes)
			for b.Loop() {
				f.Preempt(pod, proposed)
			}
		})
	}
}
