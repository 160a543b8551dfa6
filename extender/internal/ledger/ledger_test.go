package ledger

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/api/v1alpha1"
)

func TestReservationsCountBeforeTheWatchShowsThem(t *testing.T) {
	b := newBooks(t)
	b.addNode("n", 46068)
	var placed int
	for i := range 24 {
		if _, err := b.Reserve(b.store(newPod(fmt.Sprint(i), 2000)), "n"); err == nil {
			placed++
		} else if !errors.Is(err, ErrNoRoom) {
			t.Fatal(err)
		}
	}
	if placed != 23 {
		t.Errorf("%d shares of 2000 MiB went on a card of 46068, want 23", placed)
	}
}

func TestAnOverbookedCardHasNothingFreeAndIsReported(t *testing.T) {
	b := newBooks(t)
	b.addNode("n", 11<<10)
	b.show(newPod("a", 6<<10, on("n", 0)), newPod("b", 6<<10, on("n", 0)))
	b.wantFree("n", 0)
	if reason := b.refusal("n", 1<<10); !strings.Contains(reason, "overbooked by 1024 MiB") {
		t.Errorf("the reason is %q", reason)
	}
	want := ModelTotals{Cards: 1, Overbooked: 1, UsableMiB: 11 << 10, Booked: share.Use{MemoryMiB: 12 << 10}}
	if diff := cmp.Diff(want, b.Totals().Models["Tesla T4"]); diff != "" {
		t.Errorf("totals (-want +got):\n%s", diff)
	}
}

func TestInitContainersCountByTheirPeakAndSidecarsAdd(t *testing.T) {
	for name, tc := range map[string]struct {
		sidecar  bool
		wantFree int64
	}{
		"three init containers":  {wantFree: 16384 - 10_000},
		"after a native sidecar": {sidecar: true, wantFree: 16384 - 10_000 - 2000},
	} {
		t.Run(name, func(t *testing.T) {
			b, pod := newBooks(t), newPod("pod", 0)
			b.addNode("n", 16384)
			var record share.Limits
			add := func(name string, mib int64) {
				record.Containers = append(record.Containers, share.ContainerLimits{Name: name, Share: share.Share{Cards: 1, MemoryMiB: mib}})
			}
			if tc.sidecar {
				pod.Spec.InitContainers = []corev1.Container{{Name: "sidecar", RestartPolicy: new(corev1.ContainerRestartPolicyAlways)}}
				add("sidecar", 2000)
			}
			for _, name := range []string{"a", "b", "c"} {
				pod.Spec.InitContainers = append(pod.Spec.InitContainers, corev1.Container{Name: name})
				add(name, 10_000)
			}
			add("main", 4000)
			limits(record)(pod)

			pod.Annotations = b.reserve(b.store(pod), "n").Annotations
			b.wantFree("n", tc.wantFree)
			pod.Spec.NodeName = "n"
			b.show(pod)
			b.wantFree("n", tc.wantFree)
		})
	}
}

func TestHowLongAShareIsKept(t *testing.T) {
	for name, tc := range map[string]struct {
		then func(b *books, pod *corev1.Pod, r Reservation)
		kept bool
	}{
		"bound":       {kept: true, then: func(b *books, _ *corev1.Pod, _ Reservation) { b.show(newPod("pod", 600, on("n", 0))) }},
		"terminating": {kept: true, then: func(b *books, _ *corev1.Pod, _ Reservation) { b.show(newPod("pod", 600, on("n", 0), leaving)) }},
		"failed before it started": {then: func(b *books, pod *corev1.Pod, _ Reservation) {
			on("n", 0)(pod)
			pod.Status.Phase = corev1.PodFailed
			b.show(pod)
		}},
		"deleted":                 {then: func(b *books, pod *corev1.Pod, _ Reservation) { b.delete(pod) }},
		"missing from a relist":   {then: func(b *books, _ *corev1.Pod, _ Reservation) { b.ReplacePods(nil, b.version+1) }},
		"newer than a relist":     {kept: true, then: func(b *books, _ *corev1.Pod, _ Reservation) { b.ReplacePods(nil, b.version-1) }},
		"shown at its version":    {kept: true, then: func(b *books, pod *corev1.Pod, _ Reservation) { b.SetPod(NewPod(pod)) }},
		"changed and still loose": {then: func(b *books, pod *corev1.Pod, _ Reservation) { b.show(pod) }},
		"refused by the server":   {then: func(b *books, _ *corev1.Pod, r Reservation) { b.Cancel(r) }},
		"bound then missing from a relist": {then: func(b *books, _ *corev1.Pod, _ Reservation) {
			b.show(newPod("pod", 600, on("n", 0)))
			b.ReplacePods(nil, b.version+1)
		}},
		"in doubt for a long time": {kept: true, then: func(b *books, _ *corev1.Pod, r Reservation) {
			b.Doubt(r)
			b.clock.Step(1000 * holdTime)
			b.Calls()
		}},
		"its GPUNode made anew": {kept: true, then: func(b *books, _ *corev1.Pod, _ Reservation) {
			b.ReplaceInventories(nil, 0)
			b.ReplaceMachines(nil, 0)
			b.addNode("n", 1000)
		}},
	} {
		t.Run(name, func(t *testing.T) {
			b, pod := newBooks(t), newPod("pod", 600)
			b.addNode("n", 1000)
			tc.then(b, pod, b.reserve(b.store(pod), "n"))
			b.wantFree("n", map[bool]int64{true: 400, false: 1000}[tc.kept])
		})
	}
}

func TestAPodDeletedBetweenFilterAndBindTakesNothing(t *testing.T) {
	b, pod := newBooks(t), newPod("pod", 600)
	b.addNode("n", 1000)
	offered := b.store(pod)
	b.Choose(offered, []string{"n"})
	b.wantFree("n", 400)
	b.delete(pod)
	if _, err := b.Reserve(offered, "n"); err == nil {
		t.Error("a deleted pod got a reservation")
	}
	b.wantFree("n", 1000)
}

func TestAHoldExpiresAndMovesWithItsPod(t *testing.T) {
	b := newBooks(t)
	b.addNode("a", 1000)
	b.addNode("b", 1000)
	pod := b.store(newPod("pod", 600))
	b.Choose(pod, []string{"a"})
	b.Choose(pod, []string{"b"})
	b.wantFree("a", 1000)
	b.wantFree("b", 400)
	b.clock.Step(holdTime + 1)
	b.Calls()
	b.wantFree("b", 1000)
}

func TestBindingAgainBooksNothingMore(t *testing.T) {
	b := newBooks(t)
	b.addNode("a", 2000)
	b.addNode("b", 2000)
	pod := b.store(newPod("pod", 600))
	b.reserve(pod, "a")
	if _, err := b.Reserve(pod, "b"); err == nil {
		t.Error("a pod got two reservations")
	}
	b.show(newPod("pod", 600, on("a", 0)))
	if _, err := b.Reserve(pod, "a"); !errors.Is(err, ErrBound) {
		t.Errorf("binding to the pod's own node gave %v", err)
	}
	if _, err := b.Reserve(pod, "b"); err == nil || errors.Is(err, ErrBound) {
		t.Errorf("binding to another node gave %v", err)
	}
	b.wantFree("a", 1400)
	b.wantFree("b", 2000)
}

func TestWhyANodeOffersNoCard(t *testing.T) {
	for want, change := range map[string]func(*v1alpha1.GPUNode){
		"node has no GPUNode": func(n *v1alpha1.GPUNode) { n.Name = "another" },
		"GPUNode is not ready (NoDriver)": func(n *v1alpha1.GPUNode) {
			n.Status.Conditions[0].Status, n.Status.Conditions[0].Reason = metav1.ConditionFalse, "NoDriver"
		},
		"GPUNode is not ready":  func(n *v1alpha1.GPUNode) { n.Status.Conditions = nil },
		"cards are cordoned":    func(n *v1alpha1.GPUNode) { n.Spec.CordonedCards = []string{"n/0"} },
		"cards are unhealthy":   func(n *v1alpha1.GPUNode) { n.Status.Cards[0].State = v1alpha1.CardUnhealthy },
		"cards are unsupported": func(n *v1alpha1.GPUNode) { n.Status.Cards[0].State = v1alpha1.CardUnsupported },
		"held outside gpuslice": func(n *v1alpha1.GPUNode) { n.Status.Cards[0].ForeignMemoryMiB = 900 },
		"offered only whole":    func(n *v1alpha1.GPUNode) { n.Status.Cards[0].Levels.Memory = v1alpha1.MemoryLevelNone },
	} {
		t.Run(want, func(t *testing.T) {
			b, node := newBooks(t), gpuNode("n", 1000)
			change(node)
			b.SetInventory(NewInventory(node))
			if reason := b.refusal("n", 500); !strings.Contains(reason, want) {
				t.Errorf("filter's reason is %q", reason)
			}
			if _, err := b.Reserve(b.store(newPod("pod", 500)), "n"); err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("bind's reason is %v", err)
			}
			if reason := b.refusal("n", 0); reason != "" {
				t.Errorf("a pod with no share is refused: %s", reason)
			}
		})
	}
}

func TestRecordsThatCannotBeReadAreNeverTakenForZero(t *testing.T) {
	b := newBooks(t)
	b.addNode("n", 1000)
	annotated := func(key string) option { return func(pod *corev1.Pod) { pod.Annotations[key] = `{"version":2}` } }
	unadmitted := func(pod *corev1.Pod) {
		pod.Spec.Containers[0].Resources.Requests = corev1.ResourceList{share.ResourceCompute: resource.MustParse("25")}
	}
	for want, spoil := range map[string]option{"version is 2": annotated(share.LimitsAnnotation), "has no annotation": unadmitted} {
		if reason := b.refusal("n", 0, spoil); !strings.Contains(reason, want) || !strings.Contains(reason, "create the pod again") {
			t.Errorf("the reason is %q, want %q and the fix", reason, want)
		}
		if _, err := b.Reserve(b.store(newPod("pod", 0, spoil)), "n"); err == nil {
			t.Errorf("a pod that %s got a reservation", want)
		}
	}
	b.show(newPod("future", 0, on("n"), annotated(share.AllocationAnnotation)))
	if reason := b.refusal("n", 1); !strings.Contains(reason, "team/future") {
		t.Errorf("beside an unreadable allocation the reason is %q", reason)
	}
}

func TestThePlainAnnotationsGiveWhatAContainerSees(t *testing.T) {
	for name, tc := range map[string]struct {
		level        v1alpha1.MemoryLevel
		action       v1alpha1.MemoryAction
		wantFraction string
	}{
		"a watchdog":                {level: v1alpha1.MemoryLevelWatchdog, wantFraction: "0.4761"},
		"the driver's limit":        {level: v1alpha1.MemoryLevelDriver, wantFraction: "1"},
		"a limit that is only told": {level: v1alpha1.MemoryLevelDriver, action: v1alpha1.MemoryWarn, wantFraction: "0.4761"},
	} {
		t.Run(name, func(t *testing.T) {
			b, node := newBooks(t), gpuNode("n", 2000, 1000)
			for i := range node.Status.Cards {
				node.Status.Cards[i].TotalMemoryMiB += 50
				node.Status.Cards[i].Levels.Memory = tc.level
			}
			b.SetInventory(NewInventory(node))
			got := b.reserve(b.store(newPod("pod", 0, limits(share.Limits{
				Containers:  []share.ContainerLimits{{Name: "main", Share: share.Share{Cards: 2, MemoryFraction: must(share.NewFraction(1, 2))}}},
				Enforcement: v1alpha1.Enforcement{Memory: tc.action},
			}))), "n").Annotations
			delete(got, share.AllocationAnnotation)
			want := map[string]string{
				share.DevicesPrefix + "main":        "n/0,n/1",
				share.MemoryMiBPrefix + "main":      "500",
				share.MemoryFractionPrefix + "main": tc.wantFraction,
			}
			if diff := cmp.Diff(want, got); diff != "" {
				t.Errorf("annotations (-want +got):\n%s", diff)
			}
		})
	}
}

func TestFilterDecidesAloneUnlessThereArePreferences(t *testing.T) {
	prefersC := func(pod *corev1.Pod) {
		pod.Spec.Affinity = &corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{
			PreferredDuringSchedulingIgnoredDuringExecution: []corev1.PreferredSchedulingTerm{{Weight: 1, Preference: corev1.NodeSelectorTerm{
				MatchExpressions: []corev1.NodeSelectorRequirement{{Key: corev1.LabelHostname, Operator: corev1.NodeSelectorOpIn, Values: []string{"c"}}},
			}}},
		}}
	}
	for name, tc := range map[string]struct {
		options   []option
		taint     corev1.TaintEffect
		wantNodes []string
		wantRanks []int64
	}{
		"packing":            {wantNodes: []string{"b"}, wantRanks: []int64{10}},
		"spreading ties":     {options: []option{func(pod *corev1.Pod) { pod.Spec.SchedulerName = share.ProfileSpread }}, wantNodes: []string{"a"}, wantRanks: []int64{10}},
		"preferred affinity": {options: []option{prefersC}, wantNodes: []string{"c", "b", "a"}, wantRanks: []int64{10, 9, 0}},
		"a shunned node":     {taint: corev1.TaintEffectPreferNoSchedule, wantNodes: []string{"c", "b", "a"}, wantRanks: []int64{0, 10, 0}},
	} {
		t.Run(name, func(t *testing.T) {
			b := newBooks(t)
			for _, node := range []string{"a", "b", "c"} {
				b.addNode(node, 1000)
			}
			b.SetMachine(machine("b", corev1.Taint{Effect: tc.taint}))
			b.show(newPod("first", 300, on("b", 0)))
			pod := b.store(newPod("pod", 300, tc.options...))
			nodes := b.Choose(pod, []string{"unknown", "c", "b", "a"}).Nodes
			if diff := cmp.Diff(tc.wantNodes, nodes) + cmp.Diff(tc.wantRanks, b.Rank(pod, nodes, 10)); diff != "" {
				t.Errorf("nodes and ranks (-want +got):\n%s", diff)
			}
		})
	}
}
