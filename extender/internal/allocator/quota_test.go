package allocator

import (
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/extender/internal/ledger"
)

const t4, a100 = "Tesla T4", "NVIDIA A100-SXM4-80GB"

// quota returns a quota of the namespace "team". models holds each model's name and then its limit.
func quota(name, cards string, models ...string) *v1alpha1.GPUQuota {
	q := &v1alpha1.GPUQuota{ObjectMeta: metav1.ObjectMeta{Namespace: "team", Name: name}, Spec: v1alpha1.CardAmounts{Cards: v1alpha1.CardCount(cards)}}
	for pair := range slices.Chunk(models, 2) {
		q.Spec.Models = append(q.Spec.Models, v1alpha1.ModelAmount{Model: pair[0], Cards: v1alpha1.CardCount(pair[1])})
	}
	return q
}

func (f *fixture) setQuotas(quotas ...*v1alpha1.GPUQuota) {
	for _, q := range quotas {
		f.ledger.SetQuota(ledger.NewQuota(q))
	}
}

func (f *fixture) addNodeOf(model, name string, cardMiB ...int64) {
	node := gpuNode(name, cardMiB...)
	for i := range node.Status.Cards {
		node.Status.Cards[i].Model = model
	}
	f.ledger.SetNode(newNode(name))
	f.ledger.SetInventory(ledger.NewInventory(node))
}

func asking(s share.Share, models ...string) option {
	return limits(share.Limits{Containers: []share.ContainerLimits{{Name: "main", Share: s}}, Models: models})
}

func pendingFor(reason string) option {
	return func(pod *corev1.Pod) {
		pod.Status.Conditions = []corev1.PodCondition{{Type: corev1.PodScheduled, Reason: reason}}
	}
}

// try answers the scheduler's filter: with the node that is held for the pod, or with a reason.
func (f *fixture) try(pod *corev1.Pod, nodes ...string) string {
	f.show(pod)
	if excess := f.PastQuota(ledger.NewPod(pod)); excess != nil {
		return excess.String()
	}
	result := f.Hold(ledger.NewPod(pod), nodes)
	if result.Best == nil {
		return result.Refusals[nodes[0]]
	}
	return result.Best.Name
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
			f.setQuotas(quota("q", "2"))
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
	f.setQuotas(quota("all", "1"), quota("dear", "", "A100", "0.25"))
	f.wantTry(newPod("first", 600), "small", "small")
	f.wantTry(newPod("refused", 600), "GPUQuota all allows 1 card: the namespace has taken 0.6 and the pod needs 0.6", "small")
	f.wantTry(newPod("second", 600), "large", "small", "large")
	f.wantTry(newPod("third", 600), "GPUQuota dear allows 0.25 A100 cards: the namespace has taken 0.15 and the pod needs 0.15", "small", "large")
}

func TestAReservationCannotPassAQuotaThatWasTakenSinceItsSnapshot(t *testing.T) {
	f := newFixture(t)
	f.addNode("n", 1000)
	f.addNode("m", 1000)
	f.setQuotas(quota("q", "1"))
	late := must(f.evaluator.Place(f.store(newPod("late", 600)), f.ledger.Snapshot().Node("m")))
	f.reserve(f.store(newPod("early", 600)), "n")
	if late.Reserved = true; f.ledger.Assume(late) == nil {
		t.Error("the ledger took both")
	}
}

func TestPodsOnCardsThatNoGPUNodeDescribesStillCount(t *testing.T) {
	f := newFixture(t)
	f.addNode("n", 1000)
	f.setQuotas(quota("q", "1"))
	f.show(newPod("running", 100, on("late", 0)))
	f.wantTry(newPod("new", 100), "GPUQuota q allows 1 card: the namespace has taken 1 and the pod needs 0.1", "n")
	f.addNode("late", 1000)
	f.wantTry(newPod("new", 100), "n", "n")
}

func TestAPodThatIsHiddenFromAutoscalersOvertakesOnlyAtItsSecondTry(t *testing.T) {
	f := newFixture(t)
	f.addNode("n", 1000, 1000)
	f.setQuotas(quota("q", "1"))
	f.show(newPod("ahead", 1000, pendingFor(corev1.PodReasonUnschedulable)))
	hidden := newPod("hidden", 1000, pendingFor(share.ReasonOverQuota))
	f.wantTry(hidden, "GPUQuota q allows 1 card: the namespace has taken 0 (and pods ahead of this one wait for 1) and the pod needs 1", "n")

	f.show(newPod("hidden", 1000, pendingFor(corev1.PodReasonSchedulerError)))
	if verdicts := f.Verdicts(f.ledger.Snapshot()); verdicts[0].Outdated() || !verdicts[1].Outdated() {
		t.Errorf("only the second is to be hidden again, of %+v", verdicts)
	}
	f.wantTry(hidden, "n", "n")
}

func TestAPodPastItsQuotaEvictsNobody(t *testing.T) {
	for cards, want := range map[string]int{"1.5": 0, "2": 1} {
		f := newFixture(t)
		f.addNode("n", 1000, 1000)
		f.setQuotas(quota("q", cards))
		f.show(newPod("own", 1000, on("n", 0), priority(5)), newPod("stranger", 1000, on("n", 1), inNamespace("other")))
		urgent := newPod("urgent", 1000, priority(5))
		f.try(urgent, "n")
		f.clock.Step(preemptionDelay)
		proposals := f.Nominate()
		for _, n := range proposals {
			f.Undo(n)
		}
		victims, _ := f.Preempt(ledger.NewPod(urgent), proposal("n", "stranger"))
		if len(proposals) != want || len(victims) != want {
			t.Errorf("under a quota of %s the extender proposes %v and the scheduler may evict %v", cards, proposals, victims)
		}
	}
}

func TestAPodIsWokenWhenItsQuotaGainsRoomOnAnotherNode(t *testing.T) {
	for name, ease := range map[string]func(*fixture){
		"raised":      func(f *fixture) { f.setQuotas(quota("q", "", "T4", "2")) },
		"deleted":     func(f *fixture) { f.ledger.DeleteQuota(ledger.NewQuota(quota("q", ""))) },
		"a pod ended": func(f *fixture) { f.delete(newPod("running", 500, on("small", 0))) },
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			f.addNodeOf(t4, "small", 500)
			f.addNodeOf(t4, "idle", 1000)
			f.addNodeOf(a100, "full", 1000)
			f.setQuotas(quota("q", "", "T4", "1"))
			f.show(newPod("running", 500, on("small", 0)), newPod("stranger", 1000, on("full", 0), inNamespace("other")))
			f.wantTry(newPod("waiting", 600), "GPUQuota q allows 1 T4 card: the namespace has taken 1 and the pod needs 0.6", "idle", "full")
			f.wantNominations()
			ease(f)
			f.wantNominations("wake waiting")
		})
	}
}

func TestQuotaThatComesFreeGoesToTheHigherPriority(t *testing.T) {
	f, running := newFixture(t), newPod("running", 1000, on("n", 0))
	f.addNode("n", 1000, 1000)
	f.setQuotas(quota("q", "1"))
	f.show(running)
	high := newPod("high", 600, priority(1), pendingFor(corev1.PodReasonSchedulerError))
	f.try(high, "n")
	f.delete(running)
	f.wantTry(newPod("low", 600), "GPUQuota q allows 1 card: the namespace has taken 0 (and pods ahead of this one wait for 0.6) and the pod needs 0.6", "n")
	f.wantTry(newPod("small", 400), "n", "n")
	f.wantTry(high, "n", "n")
}

func TestOnlyAsManyPodsAsAQuotaHoldsStayUnschedulable(t *testing.T) {
	f, half := newFixture(t), must(share.NewFraction(1, 2))
	f.setQuotas(quota("q", "1"))
	asksHalf := asking(share.Share{Cards: 1, MemoryFraction: half, Compute: half})
	f.show(newPod("a", 0, asksHalf, pendingFor(share.ReasonOverQuota)), newPod("b", 0, asksHalf, unschedulable),
		newPod("c", 0, asksHalf, pendingFor(corev1.PodReasonSchedulerError)), newPod("urgent", 0, asksHalf, unschedulable, priority(1)),
		newPod("stranger", 0, asksHalf, unschedulable, inNamespace("other")))
	type verdict struct{ Past, Outdated bool }
	got := map[string]verdict{}
	for _, v := range f.Verdicts(f.ledger.Snapshot()) {
		got[v.Pod.Name] = verdict{v.Excess != nil, v.Outdated()}
	}
	if diff := cmp.Diff(map[string]verdict{"urgent": {}, "a": {Outdated: true}, "b": {Past: true, Outdated: true}, "c": {Past: true}}, got); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}
