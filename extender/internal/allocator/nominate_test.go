package allocator

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/gpuslice/gpuslice/extender/internal/ledger"
)

// wantNominations checks the nominations that are due, each written as "wake pod node victim...".
func (f *fixture) wantNominations(want ...string) []Nomination {
	f.t.Helper()
	var got []string
	nominations := f.Nominate()
	for _, n := range nominations {
		text := string(n.Kind) + " " + n.Pod.Name
		if n.Hold != nil {
			text += " " + n.Node
			for _, victim := range n.Hold.Victims {
				text += " " + victim.Name
			}
		}
		got = append(got, text)
	}
	if diff := cmp.Diff(want, got); diff != "" {
		f.t.Errorf("nominations (-want +got):\n%s", diff)
	}
	return nominations
}

// refuse has the watch show pods that the extender has refused.
func (f *fixture) refuse(pods ...*corev1.Pod) {
	for _, pod := range pods {
		f.show(pod)
		f.Hold(ledger.NewPod(pod), nil)
	}
}

// refuseOnSample is refuse where the scheduler has offered only some of the nodes.
func (f *fixture) refuseOnSample(pods ...*corev1.Pod) {
	for _, pod := range pods {
		f.show(pod)
		f.Hold(ledger.NewPod(pod), slices.Repeat([]string{"no-cards"}, smallestSample))
	}
}

func TestOnlyAPodThatAnExtenderMayHaveRefusedIsWoken(t *testing.T) {
	f := newFixture(t)
	f.addNode("n", 1000)
	f.ReplacePods([]*ledger.Pod{f.store(newPod("before-the-restart", 100, unschedulable)), f.store(newPod("untried", 100))}, f.version)
	f.show(newPod("lacks-a-volume", 100, unschedulable))
	f.wantNominations("wake before-the-restart")
}

func TestPodsThatWaitForAnotherReasonHoldNothingAndDelayOthersLittle(t *testing.T) {
	f := newFixture(t)
	f.addNode("n", 1000)
	var pods []*ledger.Pod
	for i := range wakesPerRound {
		pods = append(pods, f.store(newPod(fmt.Sprint("lacks-a-volume-", i), 1000, unschedulable)))
	}
	f.ReplacePods(append(pods, f.store(newPod("refused", 1000, unschedulable))), f.version)
	if woken := f.Nominate(); len(woken) != wakesPerRound {
		t.Errorf("%d pods are woken", len(woken))
	}
	f.wantNominations("wake refused")
	f.wantFree("n", 1000)
	f.addNode("m", 1000)
	f.wantNominations()
}

func TestARestartDoesNotLoseAPreemptionThatWasDue(t *testing.T) {
	f := newFixture(t)
	f.addNode("n", 1000)
	f.ReplacePods([]*ledger.Pod{
		f.store(newPod("running", 1000, on("n", 0))),
		f.store(newPod("equal", 1000, unschedulable)), f.store(newPod("urgent", 1000, unschedulable, priority(1))),
	}, f.version)
	f.wantNominations("wake urgent")
	f.wantNominations()
}

func TestAWakeEndsWhenTheSchedulerTakesTheNominationAway(t *testing.T) {
	f := newFixture(t)
	f.addNode("n", 1000)
	f.refuseOnSample(newPod("first", 1000), newPod("second", 1000))
	f.wantNominations("wake first n")
	f.show(newPod("first", 1000, nominated("n")), newPod("first", 1000))
	f.wantNominations("wake second")
}

func TestRoomWakesPodsByPriorityWhileItLasts(t *testing.T) {
	f, holder := newFixture(t), newPod("holder", 1000, on("n", 0), priority(9))
	f.addNode("n", 1000)
	f.show(holder)
	f.refuse(newPod("low", 500), newPod("high", 500, priority(2)), newPod("middle", 500, priority(1)))
	f.wantNominations()
	f.delete(holder)
	for _, name := range []types.UID{"high", "middle"} {
		f.wantNominations("wake " + string(name))
		f.Hold(f.ledger.Pod(name), []string{"n"})
	}
	f.wantNominations()
}

func TestAPodIsNotWokenWhereTheSchedulerWouldRefuseIt(t *testing.T) {
	f := newFixture(t)
	f.addNode("n", 1000)
	f.addNode("tainted", 1000)
	f.ledger.SetNode(newNode("tainted", corev1.Taint{Key: "reserved", Effect: corev1.TaintEffectNoSchedule}))
	f.refuse(newPod("hungry", 1, unschedulable, cpu("9")), newPod("choosy", 1, unschedulable, func(pod *corev1.Pod) {
		pod.Spec.NodeSelector = map[string]string{corev1.LabelHostname: "tainted"}
	}))
	f.wantNominations()
	f.ledger.SetNode(newNode("tainted"))
	f.wantNominations("wake choosy")
}

func TestAWakeThatComesToNothingIsWithdrawnAndTheNextPodWoken(t *testing.T) {
	f := newFixture(t)
	f.addNode("n", 1000)
	f.refuseOnSample(newPod("first", 1000, unschedulable), newPod("second", 1000, unschedulable))
	f.wantNominations("wake first n")
	f.show(newPod("first", 1000, unschedulable, nominated("n")))
	f.wantNominations()
	f.clock.Step(holdTime + 1)
	f.wantNominations("withdraw first")
	f.show(newPod("first", 1000, unschedulable))
	f.wantNominations("wake second")
}

func TestANominationThatCannotBeWrittenIsMadeAgain(t *testing.T) {
	f := newFixture(t)
	f.addNode("n", 1000)
	failOnce := func(want string) {
		for _, n := range f.wantNominations(want) {
			f.Undo(n)
		}
		f.wantNominations(want)
	}
	f.refuse(newPod("pod", 500, unschedulable))
	failOnce("wake pod")
	f.refuseOnSample(newPod("pod", 500, unschedulable))
	f.wantNominations("wake pod n")
	f.show(newPod("pod", 500, unschedulable, nominated("n")))
	f.clock.Step(holdTime + 1)
	failOnce("withdraw pod")
	f.wantNominations()
}

func TestAPodThatRefusesWritesDoesNotKeepOthersFromBeingWoken(t *testing.T) {
	f := newFixture(t)
	f.addNode("n", 1000)
	f.refuse(newPod("stubborn", 1000, priority(1)), newPod("other", 1000))
	for _, n := range f.wantNominations("wake stubborn") {
		f.Postpone(n)
	}
	f.wantNominations("wake other")
	f.clock.Step(time.Second)
	f.wantNominations("wake stubborn")
}

func TestATerminatingPodDoesNotWait(t *testing.T) {
	f := newFixture(t)
	offered := f.store(newPod("pod", 500))
	f.show(newPod("pod", 500, terminating))
	if f.Hold(offered, nil); f.Waiting() != 0 {
		t.Errorf("%d pods wait", f.Waiting())
	}
}

func TestAPodIsWokenForFewNodesInOneWindow(t *testing.T) {
	f := newFixture(t)
	for i := range 2 * maxWakes {
		f.addNode(fmt.Sprint(i), 1000)
	}
	var wakes int
	for range 2 * maxWakes {
		f.refuseOnSample(newPod("pod", 500, unschedulable))
		wakes += len(f.Nominate())
	}
	if wakes != maxWakes {
		t.Errorf("the pod was woken %d times, want %d", wakes, maxWakes)
	}
}

func TestAPodThatTheSampleFailsIsWokenForItsNodeAndPreemptsNobody(t *testing.T) {
	f := newFixture(t)
	sample := make([]string, smallestSample)
	for i := range sample {
		sample[i] = fmt.Sprint(i)
		f.addNode(sample[i], 1000)
	}
	f.addNode("free", 2000)
	f.addNode("full", 2000)
	f.show(newPod("low", 2000, on("full", 0)))
	f.wantNominations()

	pod := f.store(newPod("pod", 1500, priority(1)))
	f.Hold(pod, sample)
	if victims, _ := f.Preempt(pod, proposal("full", "low")); len(victims) > 0 {
		t.Errorf("the victims are %v, though a node is free", victims)
	}
	f.wantNominations("wake pod free")
	if victims, _ := f.Preempt(pod, proposal("full", "low")); len(victims) > 0 {
		t.Errorf("the victims are %v, though the pod is being woken", victims)
	}
}
