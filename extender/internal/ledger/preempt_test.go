package ledger

import (
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/gpuslice/gpuslice/api/share"
)

func proposal(node string, uids ...types.UID) map[string]Victims {
	return map[string]Victims{node: {Pods: uids}}
}

func guarded(pod *corev1.Pod) { pod.Labels = map[string]string{"app": "guarded"} }

func TestVictimsAreCorrectedToThoseThatMakeRoom(t *testing.T) {
	halves := func(options ...option) []*corev1.Pod {
		return []*corev1.Pod{
			newPod("a0", 500, append(options, on("n", 0))...), newPod("b0", 500, on("n", 0)),
			newPod("a1", 500, on("n", 1)), newPod("b1", 500, on("n", 1)),
		}
	}
	hostPort := func(pod *corev1.Pod) { pod.Spec.Containers[0].Ports = []corev1.ContainerPort{{HostPort: 80}} }
	twoCards := limits(share.Limits{Containers: []share.ContainerLimits{{Name: "main", Share: share.Share{Cards: 2, MemoryMiB: 500}}}})
	for name, tc := range map[string]struct {
		tenants        []*corev1.Pod
		mib            int64
		options        []option
		proposed, want []types.UID
		wantViolations int64
	}{
		"one card and nobody else": {tenants: halves(), mib: 1000, proposed: []types.UID{"b0", "b1"}, want: []types.UID{"a0", "b0"}},
		"the fewest": {
			tenants: []*corev1.Pod{newPod("small", 200, on("n", 0)), newPod("tiny", 100, on("n", 0)), newPod("large", 700, on("n", 0)), newPod("equal", 1000, on("n", 1), priority(5))},
			mib:     300, proposed: []types.UID{"small", "tiny"}, want: []types.UID{"large"},
		},
		"the lower priority among equally few": {tenants: halves(priority(1)), mib: 1000, proposed: []types.UID{"b0", "b1"}, want: []types.UID{"a1", "b1"}},
		"a budget is spared":                   {tenants: halves(guarded), mib: 1000, proposed: []types.UID{"b0", "b1"}, want: []types.UID{"a1", "b1"}},
		"a budget that cannot be spared": {
			tenants: []*corev1.Pod{newPod("guarded", 1000, on("n", 0), guarded), newPod("equal", 1000, on("n", 1), priority(5))},
			mib:     1000, proposed: []types.UID{"guarded"}, want: []types.UID{"guarded"}, wantViolations: 1,
		},
		"a pod that is leaving anyway": {tenants: halves(leaving), mib: 500, proposed: []types.UID{"b1"}, want: []types.UID{"a0"}},
		"one on each of two cards":     {tenants: halves(priority(5)), options: []option{twoCards}, proposed: []types.UID{"a1", "b1"}, want: []types.UID{"b0", "b1"}},
		"no card can be freed": {
			tenants: []*corev1.Pod{newPod("e0", 500, on("n", 0), priority(5)), newPod("b0", 500, on("n", 0)), newPod("e1", 500, on("n", 1), priority(5)), newPod("b1", 500, on("n", 1))},
			mib:     1000, proposed: []types.UID{"b0", "b1"},
		},
		"a victim with no share stays one": {
			tenants: append(halves(), newPod("plain", 0, on("n"))), mib: 1000,
			proposed: []types.UID{"plain", "b0", "b1"}, want: []types.UID{"a0", "b0", "plain"},
		},
		"the CPU is freed too": {
			tenants: []*corev1.Pod{newPod("a0", 500, on("n", 0)), newPod("e0", 500, on("n", 0), priority(5)), newPod("a1", 100, on("n", 1), cpu("8")), newPod("e1", 900, on("n", 1), priority(5))},
			mib:     500, options: []option{cpu("1")}, proposed: []types.UID{"a0", "a1"}, want: []types.UID{"a0", "a1"},
		},
		"a victim may hold the host port":              {tenants: halves(), mib: 1000, options: []option{hostPort}, proposed: []types.UID{"b0", "b1"}, want: []types.UID{"a0", "b0", "b1"}},
		"a pod with no share is left to the scheduler": {tenants: halves(), proposed: []types.UID{"b0", "b1"}, want: []types.UID{"b0", "b1"}},
	} {
		t.Run(name, func(t *testing.T) {
			b := newBooks(t)
			b.addNode("n", 1000, 1000)
			b.SetBudget(NewBudget(&policyv1.PodDisruptionBudget{
				ObjectMeta: metav1.ObjectMeta{Namespace: "team", Name: "spent"},
				Spec:       policyv1.PodDisruptionBudgetSpec{Selector: &metav1.LabelSelector{MatchLabels: map[string]string{"app": "guarded"}}},
			}))
			b.show(tc.tenants...)
			got, kept := b.Correct(b.store(newPod("urgent", tc.mib, append(tc.options, priority(5))...)), proposal("n", tc.proposed...))["n"]
			slices.Sort(got.Pods)
			if diff := cmp.Diff(Victims{Pods: tc.want, Violations: tc.wantViolations}, got); diff != "" || kept != (tc.want != nil) {
				t.Errorf("the node is kept: %v; victims (-want +got):\n%s", kept, diff)
			}
		})
	}
}

func TestRoomThatIsMadeForAPodIsKeptForIt(t *testing.T) {
	b := newBooks(t)
	b.addNode("n", 1000)
	b.show(newPod("last", 500, on("n", 0), leaving), newPod("urgent", 1000, priority(5), nominated("n")))
	if b.refusal("n", 500, priority(5)) == "" {
		t.Error("a newcomer took the half that a victim has left")
	}
	if reason := b.refusal("n", 500, priority(6)); reason != "" {
		t.Errorf("a pod of higher priority is refused: %s", reason)
	}
}

func TestTheLedgerPreemptsOnceWhereOnlyTheCardsAreFull(t *testing.T) {
	never := func(pod *corev1.Pod) { pod.Spec.PreemptionPolicy = new(corev1.PreemptNever) }
	for name, tc := range map[string]struct {
		options        []option
		schedulersTurn bool
		want           []string
	}{
		"a higher priority":              {options: []option{priority(2)}, want: []string{"preempt urgent n lowest"}},
		"the same priority":              {},
		"a pod that never preempts":      {options: []option{priority(2), never}},
		"the scheduler's own preempting": {options: []option{priority(2)}, schedulersTurn: true},
	} {
		t.Run(name, func(t *testing.T) {
			b := newBooks(t)
			b.addNode("n", 1000, 1000)
			b.addNode("full", 1000)
			b.show(newPod("low", 600, on("n", 0), priority(1)), newPod("lowest", 600, on("n", 1)), newPod("other", 1000, on("full", 0)))
			pod := b.store(newPod("urgent", 600, tc.options...))
			b.Choose(pod, []string{"n"})
			if tc.schedulersTurn {
				b.Correct(pod, proposal("full", "other"))
			}
			b.wantCalls()
			b.clock.Step(preemptionDelay)
			if b.wantCalls(tc.want...); tc.want == nil {
				return
			}

			b.show(newPod("lowest", 600, on("n", 1), leaving), newPod("urgent", 600, append(tc.options, nominated("n"))...))
			b.Choose(b.Pod("urgent"), []string{"n"})
			b.clock.Step(preemptionPause)
			b.wantCalls()
		})
	}
}
