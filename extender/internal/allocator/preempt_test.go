package allocator

import (
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	extenderv1 "k8s.io/kube-scheduler/extender/v1"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/extender/internal/ledger"
	"github.com/gpuslice/gpuslice/extender/internal/placement"
)

func proposal(node string, uids ...string) placement.Victims {
	victims := &extenderv1.MetaVictims{}
	for _, uid := range uids {
		victims.Pods = append(victims.Pods, &extenderv1.MetaPod{UID: uid})
	}
	return placement.Victims{node: victims}
}

// wantEvictions has the scheduler offer nodes for a pod, and checks whom the extender then evicts.
func (f *fixture) wantEvictions(pod *corev1.Pod, offered []string, want ...string) {
	f.t.Helper()
	f.show(pod)
	f.Hold(ledger.NewPod(pod), offered)
	var got []string
	if n, confirmed := f.Confirm(ledger.NewPod(pod), offered); confirmed {
		for _, victim := range n.Hold.Victims {
			got = append(got, victim.Name)
		}
	}
	if diff := cmp.Diff(want, got); diff != "" {
		f.t.Errorf("evictions (-want +got):\n%s", diff)
	}
}

func guarded(pod *corev1.Pod) { pod.Labels = map[string]string{"app": "guarded"} }

func TestVictimsAreChangedToThoseThatMakeRoom(t *testing.T) {
	halves := func(options ...option) []*corev1.Pod {
		return []*corev1.Pod{
			newPod("a0", 500, append(options, on("n", 0))...), newPod("b0", 500, on("n", 0)),
			newPod("a1", 500, on("n", 1)), newPod("b1", 500, on("n", 1)),
		}
	}
	hostPort := func(pod *corev1.Pod) { pod.Spec.Containers[0].Ports = []corev1.ContainerPort{{HostPort: 80}} }
	twoCards := limits(share.Limits{Containers: []share.ContainerLimits{{Name: "main", Share: share.Share{Cards: 2, MemoryMiB: 500}}}})
	for name, tc := range map[string]struct {
		running        []*corev1.Pod
		mib            int64
		options        []option
		proposed, want []string
		wantViolations int64
	}{
		"one card and nobody else": {running: halves(), mib: 1000, proposed: []string{"b0", "b1"}, want: []string{"a0", "b0"}},
		"the fewest": {
			running: []*corev1.Pod{newPod("small", 200, on("n", 0)), newPod("tiny", 100, on("n", 0)), newPod("large", 700, on("n", 0)), newPod("equal", 1000, on("n", 1), priority(5))},
			mib:     300, proposed: []string{"small", "tiny"}, want: []string{"large"},
		},
		"the lower priority among equally few": {running: halves(priority(1)), mib: 1000, proposed: []string{"b0", "b1"}, want: []string{"a1", "b1"}},
		"a budget is spared":                   {running: halves(guarded), mib: 1000, proposed: []string{"b0", "b1"}, want: []string{"a1", "b1"}},
		"a budget that cannot be spared": {
			running: []*corev1.Pod{newPod("guarded", 1000, on("n", 0), guarded), newPod("equal", 1000, on("n", 1), priority(5))},
			mib:     1000, proposed: []string{"guarded"}, want: []string{"guarded"}, wantViolations: 1,
		},
		"a pod that is terminating anyway": {running: halves(terminating), mib: 500, proposed: []string{"b1"}, want: []string{"a0"}},
		"one on each of two cards":         {running: halves(priority(5)), options: []option{twoCards}, proposed: []string{"a1", "b1"}, want: []string{"b0", "b1"}},
		"no card can be freed": {
			running: []*corev1.Pod{newPod("e0", 500, on("n", 0), priority(5)), newPod("b0", 500, on("n", 0)), newPod("e1", 500, on("n", 1), priority(5)), newPod("b1", 500, on("n", 1))},
			mib:     1000, proposed: []string{"b0", "b1"},
		},
		"a victim with no share stays one": {
			running: append(halves(), newPod("plain", 0, on("n"))), mib: 1000,
			proposed: []string{"plain", "b0", "b1"}, want: []string{"a0", "b0", "plain"},
		},
		"the CPU is freed too": {
			running: []*corev1.Pod{newPod("a0", 500, on("n", 0)), newPod("e0", 500, on("n", 0), priority(5)), newPod("a1", 100, on("n", 1), cpu("8")), newPod("e1", 900, on("n", 1), priority(5))},
			mib:     500, options: []option{cpu("1")}, proposed: []string{"a0", "a1"}, want: []string{"a0", "a1"},
		},
		"a victim may hold the host port":              {running: halves(), mib: 1000, options: []option{hostPort}, proposed: []string{"b0", "b1"}, want: []string{"a0", "b0", "b1"}},
		"a pod with no share is left to the scheduler": {running: halves(), proposed: []string{"b0", "b1"}, want: []string{"b0", "b1"}},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			f.addNode("n", 1000, 1000)
			f.ledger.SetBudget(ledger.NewBudget(&policyv1.PodDisruptionBudget{
				ObjectMeta: metav1.ObjectMeta{Namespace: "team", Name: "spent"},
				Spec:       policyv1.PodDisruptionBudgetSpec{Selector: &metav1.LabelSelector{MatchLabels: map[string]string{"app": "guarded"}}},
			}))
			f.show(tc.running...)
			got, _ := f.Preempt(f.store(newPod("urgent", tc.mib, append(tc.options, priority(5))...)), proposal("n", tc.proposed...))
			want := placement.Victims{}
			if tc.want != nil {
				want = proposal("n", tc.want...)
				want["n"].NumPDBViolations = tc.wantViolations
			}
			byUID := cmpopts.SortSlices(func(a, b *extenderv1.MetaPod) bool { return a.UID < b.UID })
			if diff := cmp.Diff(want, got, byUID); diff != "" {
				t.Errorf("victims (-want +got):\n%s", diff)
			}
		})
	}
}

func TestRoomThatIsMadeForAPodIsKeptForIt(t *testing.T) {
	f := newFixture(t)
	f.addNode("n", 1000)
	f.show(newPod("last", 500, on("n", 0), terminating), newPod("urgent", 1000, priority(5), nominated("n")))
	if f.refusal("n", 500, priority(5)) == "" {
		t.Error("a newcomer took the half that a victim has left")
	}
	if reason := f.refusal("n", 500, priority(6)); reason != "" {
		t.Errorf("a pod of higher priority is refused: %s", reason)
	}
}

func TestTheExtenderPreemptsOnceWhereOnlyTheCardsAreFull(t *testing.T) {
	never := func(pod *corev1.Pod) { pod.Spec.PreemptionPolicy = new(corev1.PreemptNever) }
	for name, tc := range map[string]struct {
		options        []option
		schedulersTurn bool
		want           []string
	}{
		"a higher priority":              {options: []option{priority(2)}, want: []string{"wake urgent n lowest"}},
		"the same priority":              {},
		"a pod that never preempts":      {options: []option{priority(2), never}},
		"the scheduler's own preempting": {options: []option{priority(2)}, schedulersTurn: true},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			f.addNode("n", 1000, 1000)
			f.addNode("full", 1000)
			f.show(newPod("low", 600, on("n", 0), priority(1)), newPod("lowest", 600, on("n", 1)), newPod("other", 1000, on("full", 0)))
			pod := f.store(newPod("urgent", 600, tc.options...))
			f.Hold(pod, []string{"n"})
			if tc.schedulersTurn {
				f.Preempt(pod, proposal("full", "other"))
			}
			f.wantNominations()
			f.clock.Step(preemptionDelay)
			if f.wantNominations(tc.want...); tc.want == nil {
				return
			}

			urgent := newPod("urgent", 600, append(tc.options, nominated("n"))...)
			f.wantEvictions(urgent, []string{"n"}, "lowest")
			if victims, _ := f.Preempt(f.ledger.Pod("urgent"), proposal("full", "other")); len(victims) > 0 {
				t.Errorf("the scheduler is told to evict %v too", victims)
			}
			f.show(newPod("lowest", 600, on("n", 1), terminating))
			f.wantEvictions(urgent, []string{"n"})
			f.clock.Step(holdTime + 1)
			f.wantNominations()
			if victims, _ := f.Preempt(f.ledger.Pod("urgent"), proposal("full", "other")); len(victims) > 0 {
				t.Errorf("while the victim terminates, the scheduler is told to evict %v", victims)
			}
		})
	}
}
