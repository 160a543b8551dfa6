package queue

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/extender/internal/ledger"
)

const t4, a100 = "Tesla T4", "NVIDIA A100-SXM4-80GB"

// gpuQuota returns a quota of the namespace "team". models holds each model's name and then its limit.
func gpuQuota(name, cards string, models ...string) *v1alpha1.GPUQuota {
	q := &v1alpha1.GPUQuota{ObjectMeta: metav1.ObjectMeta{Namespace: "team", Name: name}, Spec: v1alpha1.GPUQuotaSpec{Cards: v1alpha1.CardCount(cards)}}
	for pair := range slices.Chunk(models, 2) {
		q.Spec.Models = append(q.Spec.Models, v1alpha1.ModelAmount{Model: pair[0], Cards: v1alpha1.CardCount(pair[1])})
	}
	return q
}

func (f *fixture) setQuotas(quotas ...*v1alpha1.GPUQuota) {
	for _, q := range quotas {
		f.ledger.Quotas.Set(ledger.NewQuota(q))
	}
}

func (f *fixture) addNodeOf(model, name string, cardMiB ...int64) {
	node := gpuNode(name, cardMiB...)
	for i := range node.Status.Cards {
		node.Status.Cards[i].Model = model
	}
	f.ledger.Nodes.Set(newNode(name))
	f.ledger.Inventories.Set(ledger.NewInventory(node))
}

func asking(s share.Share, models ...string) option {
	return limits(share.Limits{Containers: []share.ContainerLimits{{Name: "main", Share: s}}, Models: models})
}

// try answers the scheduler's filter: with the node that is held for the pod, or with a reason.
func (f *fixture) try(pod *corev1.Pod, nodes ...string) string {
	f.show(pod)
	answer := f.filter(pod.Name, nodes...)
	if answer.Best == nil {
		return answer.Wait + answer.Refusals[nodes[0]]
	}
	return answer.Best.Node
}

func (f *fixture) wantTry(pod *corev1.Pod, want string, nodes ...string) {
	f.t.Helper()
	if got := f.try(pod, nodes...); got != want {
		f.t.Errorf("pod %s gets %q, want %q", pod.Name, got, want)
	}
}

func TestAQuotaCountsTheLargerOfMemoryAndComputeOnEachCard(t *testing.T) {
	part := func(n, d int64) share.Fraction { return must(share.NewFraction(n, d)) }
	for name, tc := range map[string]struct {
		share share.Share
		fit   int
	}{
		"thirds":               {share.Share{Cards: 1, MemoryFraction: part(1, 3), Compute: part(1, 3)}, 6},
		"bytes":                {share.Share{Cards: 1, MemoryMiB: 400}, 5},
		"a part of the memory": {share.Share{Cards: 1, MemoryFraction: part(1, 2), Compute: part(1, 10)}, 4},
		"more compute":         {share.Share{Cards: 1, MemoryMiB: 100, Compute: part(1, 2)}, 4},
		"two cards":            {share.Share{Cards: 2, MemoryMiB: 300}, 3},
		"a card to itself":     {share.Share{Cards: 1, MemoryMiB: 100, Compute: part(1, 1), Exclusive: true}, 2},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			f.addNode("n", slices.Repeat([]int64{1000}, 8)...)
			f.setQuotas(gpuQuota("q", "2"))
			var fit int
			for f.try(newPod(strings.Repeat("p", fit+1), 0, asking(tc.share)), "n") == "n" {
				fit++
			}
			if fit != tc.fit {
				t.Errorf("%d fit in two cards, want %d", fit, tc.fit)
			}
			f.wantTry(newPod("stranger", 0, asking(tc.share), inNamespace("other")), "n", "n")
		})
	}
}

func TestAPodGoesToTheCardsOnWhichItIsWithinQuota(t *testing.T) {
	f := newFixture(t)
	f.addNodeOf(t4, "small", 1000, 1000)
	f.addNodeOf(a100, "large", 4000)
	f.setQuotas(gpuQuota("all", "1"), gpuQuota("dear", "", "A100", "0.25"))
	f.wantTry(newPod("first", 600), "small", "small")
	f.wantTry(newPod("refused", 600), "GPUQuota all allows 1 card: the namespace has taken 0.6 and the pod needs 0.6", "small")
	f.remove("refused")
	f.wantTry(newPod("second", 600), "large", "small", "large")
	f.wantTry(newPod("third", 600), "GPUQuota dear allows 0.25 A100 cards, and has too little left for the pod", "small", "large")
}

func TestPodsOnCardsThatNoGPUNodeDescribesStillCount(t *testing.T) {
	f := newFixture(t)
	f.addNode("n", 1000)
	f.setQuotas(gpuQuota("q", "1"))
	f.show(newPod("running", 100, on("late", 0)))
	f.wantTry(newPod("new", 100), "GPUQuota q allows 1 card, and has too little left for the pod", "n")
	f.addNode("late", 1000)
	f.pass()
	f.wantTry(newPod("new", 100), "n", "n")
}

func TestBindChecksTheQuotaWhateverBecameOfTheGate(t *testing.T) {
	f := newFixture(t)
	f.addNode("n", 1000)
	f.addNode("m", 1000)
	f.setQuotas(gpuQuota("q", "1"))
	f.reserve(f.store(newPod("early", 600)), "n")
	if _, err := f.Reserve(f.store(newPod("late", 600)), "m"); err == nil || !strings.Contains(err.Error(), "GPUQuota q allows") {
		t.Errorf("the second reservation gave %v", err)
	}
}

func TestGatesAreLiftedByPriorityAndThenAgeWhileTheQuotaLasts(t *testing.T) {
	f := newFixture(t)
	f.addNode("n", 1000, 1000)
	f.setQuotas(gpuQuota("q", "1"))
	f.show(newPod("new", 400, gated), newPod("old", 400, gated, older(time.Minute)), newPod("urgent", 400, gated, priority(1)),
		newPod("small", 200, gated), newPod("stranger", 1000, gated, inNamespace("other")))
	f.wantPass("ungate urgent", "ungate old", "ungate small", "ungate stranger")
	if c := conditionOf(f.pods["new"], share.ConditionQueued); c.Reason != share.ReasonOverQuota || !strings.HasPrefix(c.Message, "GPUQuota q allows 1 card") {
		t.Errorf("the pod that waits is told %+v", c)
	}
	f.ledger.Quotas.Delete(ledger.NewQuota(gpuQuota("q", "")))
	f.wantPass("ungate new")
	if c := conditionOf(f.pods["new"], share.ConditionQueued); c.Type != "" {
		t.Errorf("it is still told %+v", c)
	}
}

func TestFreedQuotaIsKeptForALargePodOfHigherPriority(t *testing.T) {
	f := newFixture(t)
	f.addNode("n", 1000, 1000)
	f.setQuotas(gpuQuota("q", "1"))
	f.show(newPod("a", 500, on("n", 0)), newPod("b", 500, on("n", 0)), newPod("large", 1000, gated, priority(1)), newPod("small", 250, gated),
		newPod("hopeless", 0, asking(share.Share{Cards: 2, MemoryMiB: 1000, Compute: must(share.NewFraction(1, 1))}), gated, priority(2)))
	f.remove("a")
	f.wantPass()
	f.remove("b")
	f.wantPass("ungate large")
}

func TestAPodPastItsQuotaEvictsNobody(t *testing.T) {
	for cards, want := range map[string][]string{"1.5": nil, "2": {"evict stranger for urgent"}} {
		f := newFixture(t)
		f.addNode("n", 1000, 1000)
		f.setQuotas(gpuQuota("q", cards))
		f.show(newPod("own", 1000, on("n", 0), priority(5)), newPod("stranger", 1000, on("n", 1), inNamespace("other")), newPod("urgent", 1000, priority(5)))
		f.propose("urgent", "n", "stranger")
		f.wantPass(want...)
	}
}

func TestOnlyAsManyPodsPreemptAsTheQuotaOfTheirNodesModelHolds(t *testing.T) {
	f := newFixture(t)
	f.addNodeOf(t4, "cheap", 1000, 1000, 1000)
	f.addNodeOf(a100, "dear", 1000, 1000, 1000)
	f.setQuotas(gpuQuota("q", "", "A100", "1"))
	for i := range 3 {
		f.show(newPod(fmt.Sprint("low", i), 1000, on("dear", i), inNamespace("other")), newPod(fmt.Sprint("urgent", i), 1000, priority(1), selecting("dear")))
	}
	for i := range 3 {
		f.filter(fmt.Sprint("urgent", i), "dear")
	}
	f.wantPass("evict low0 for urgent0")
	f.wantPass()
}

func TestAPodThatCannotRunClaimsNoQuota(t *testing.T) {
	for name, flaw := range map[string]option{
		"a missing volume":    mounting("missing"),
		"a mistyped selector": selecting("nowhere"),
		"a missing peer":      besideCache(),
		"too much CPU":        cpu("9"),
		"another gate":        func(pod *corev1.Pod) { pod.Spec.SchedulingGates = []corev1.PodSchedulingGate{{Name: "other"}} },
	} {
		t.Run(name, func(t *testing.T) {
			f, whole := newFixture(t), asking(must(share.Request{GPU: "1"}.Share()))
			f.addNode("n", 1000)
			f.setQuotas(gpuQuota("q", "1"))
			f.show(newPod("stranger", 1000, on("n", 0), inNamespace("other"), priority(9)))
			f.show(newPod("flawed", 0, whole, flaw, priority(1), unschedulable), newPod("next", 0, whole, gated))
			f.wantPass("ungate next")
		})
	}
}

func TestAPodThatLeavesRoomUntakenStopsClaimingQuota(t *testing.T) {
	f := newFixture(t)
	f.addNode("n", 1000)
	f.setQuotas(gpuQuota("q", "1"))
	f.show(newPod("flawed", 1000, spreading, priority(1), unschedulable), newPod("next", 1000, gated))
	f.wantPass()
	f.clock.Step(holdTime)
	f.pass()
	f.wantPass("ungate next")
}

func TestAutoscalersSeeAsManyPodsAsAQuotaHolds(t *testing.T) {
	half := asking(must(share.Request{GPU: "0.5"}.Share()))
	for name, prepare := range map[string]func(*fixture){
		"with no node": func(*fixture) {},
		"with nodes of a model that it may not use": func(f *fixture) { f.addNodeOf(a100, "dear", 1000) },
		"with full nodes": func(f *fixture) {
			f.addNode("n", 1000)
			f.show(newPod("stranger", 1000, on("n", 0), inNamespace("other"), priority(9)))
		},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			prepare(f)
			f.setQuotas(gpuQuota("q", "1", "A100", "0"))
			f.show(newPod("a", 0, half, gated), newPod("b", 0, half, gated), newPod("c", 0, half, gated))
			f.wantPass("ungate a", "ungate b")
			f.edit("a", unschedulable)
			f.edit("b", unschedulable)
			f.show(newPod("urgent", 0, half, gated, priority(1)))
			f.wantPass("ungate urgent")
			if reason := conditionOf(f.pods["b"], corev1.PodScheduled).Reason; reason != share.ReasonOverQuota {
				t.Errorf("the pod that has lost its turn is %s", reason)
			}
			f.remove("urgent")
			f.wantPass("wake b")
			if reason := conditionOf(f.pods["b"], corev1.PodScheduled).Reason; reason != corev1.PodReasonUnschedulable {
				t.Errorf("with its turn back, it is %s", reason)
			}
		})
	}
}

func TestAPodThatHasRoomPassesAnEqualOneThatWaitsForRoom(t *testing.T) {
	f := newFixture(t)
	f.addNode("n", 1000)
	f.setQuotas(gpuQuota("q", "1"))
	f.show(newPod("stranger", 500, on("n", 0), inNamespace("other")), newPod("large", 1000, unschedulable), newPod("small", 500, gated))
	f.wantPass("ungate small")
}

func TestAnAdmittedPodKeepsItsTurnWhenAnotherPassesOneThatWaitsForRoom(t *testing.T) {
	f := newFixture(t)
	f.addNode("n", 1000, 1000, 1000)
	f.setQuotas(gpuQuota("q", "2"))
	for card := range 3 {
		f.show(newPod(fmt.Sprint("stranger-", card), 100, on("n", card), inNamespace("other")))
	}
	f.show(newPod("large", 1000, unschedulable, older(time.Second)), newPod("a", 500, gated), newPod("b", 500, gated), newPod("c", 500, gated))
	f.wantPass("ungate a", "ungate b", "ungate c")
	f.wantPass()
}

func TestAPodWhoseQuotaHasJustGoneToAnotherEvictsNobodyForIt(t *testing.T) {
	for name, tenure := range map[string][]option{"a lower priority": {priority(-1)}, "a movable pod": {movable}} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			f.options.ReserveAfter = time.Minute
			f.addNode("n", 1000, 1000, 1000, 1000)
			f.setQuotas(gpuQuota("q", "2.4"))
			for card := range 4 {
				f.show(newPod(fmt.Sprint("stranger-", card), 100, on("n", card), inNamespace("other")))
			}
			// A card of the quota is kept for the oldest. The rest has room for either small pod to pass the large one, and not for both.
			f.show(newPod("oldest", 1000, unschedulable, older(time.Hour)))
			f.show(newPod("running", 400, append(tenure, on("n", 0))...), newPod("large", 1000, unschedulable, older(time.Second)))
			f.show(newPod("a", 600, gated), newPod("b", 600, gated))
			f.wantPass("ungate a")
		})
	}
}

func TestAPodIsWokenWhenItsQuotaGainsRoomOnAnotherNode(t *testing.T) {
	for name, ease := range map[string]func(*fixture){
		"raised":      func(f *fixture) { f.setQuotas(gpuQuota("q", "", "T4", "2")) },
		"deleted":     func(f *fixture) { f.ledger.Quotas.Delete(ledger.NewQuota(gpuQuota("q", ""))) },
		"a pod ended": func(f *fixture) { f.remove("running") },
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			f.addNodeOf(t4, "small", 500)
			f.addNodeOf(t4, "idle", 1000)
			f.addNodeOf(a100, "full", 1000)
			f.setQuotas(gpuQuota("q", "", "T4", "1"))
			f.show(newPod("running", 500, on("small", 0)), newPod("stranger", 1000, on("full", 0), inNamespace("other")))
			f.wantTry(newPod("waiting", 600), "GPUQuota q allows 1 T4 card: the namespace has taken 1 and the pod needs 0.6", "idle", "full")
			f.wantPass()
			ease(f)
			f.wantPass("wake waiting idle")
		})
	}
}

func TestAPodStuckPastItsGracePeriodKeepsItsCardAndNoQuota(t *testing.T) {
	f := newFixture(t)
	f.addNode("n", 1000, 1000)
	f.setQuotas(gpuQuota("q", "1"))
	f.show(newPod("stuck", 600, on("n", 0), terminating), newPod("next", 600, gated))
	f.wantPass()
	f.clock.SetTime(f.Schedule().Next)
	f.wantPass("ungate next")
	f.wantFree("n", 400, 1000)
}

// backlog has a full quota of one card, and that many pods past it.
func backlog(t testing.TB, pods int) *fixture {
	f := newFixture(t)
	f.addNode("n", 1000, 1000)
	f.setQuotas(gpuQuota("q", "1"))
	for i := range 4 {
		f.show(newPod(fmt.Sprint("running-", i), 250, on("n", 0)))
	}
	for i := range pods {
		f.show(newPod(fmt.Sprint("waiting-", i), 250, gated))
	}
	f.pass()
	return f
}

func TestWorkAndWritesFollowWhatChangedAndNotWhatWaits(t *testing.T) {
	f := backlog(t, 1000)
	if d := f.Schedule(); !d.Empty() || !d.Next.IsZero() {
		t.Errorf("with nothing changing there are %d patches, and another pass at %v", len(d.Patches), d.Next)
	}
	f.remove("running-0")
	if d := f.Schedule(); len(d.Patches) != 1 {
		t.Errorf("one pod's end causes %d patches", len(d.Patches))
	}
}

func BenchmarkPassOverABacklog(b *testing.B) {
	f := backlog(b, 5000)
	for b.Loop() {
		f.Schedule()
	}
}
