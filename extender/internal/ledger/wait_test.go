package ledger

import (
	"fmt"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
)

// wantCalls checks the calls that are due, each written as "wake pod node victim...".
func (b *books) wantCalls(want ...string) []Call {
	b.t.Helper()
	var got []string
	calls := b.Calls()
	for _, call := range calls {
		text := fmt.Sprint(call.Kind, " ", call.Pod.Name, " ", call.Node)
		for _, victim := range call.Victims {
			text += " " + victim.Name
		}
		got = append(got, text)
	}
	if diff := cmp.Diff(want, got); diff != "" {
		b.t.Errorf("calls (-want +got):\n%s", diff)
	}
	return calls
}

// refuse has the watch show pods that the extender has refused.
func (b *books) refuse(pods ...*corev1.Pod) {
	for _, pod := range pods {
		b.show(pod)
		b.Choose(NewPod(pod), nil)
	}
}

func TestOnlyAPodThatAnExtenderMayHaveRefusedIsWoken(t *testing.T) {
	b := newBooks(t)
	b.addNode("n", 1000)
	b.ReplacePods([]*Pod{b.store(newPod("before-the-restart", 100, unschedulable)), b.store(newPod("untried", 100))}, b.version)
	b.show(newPod("lacks-a-volume", 100, unschedulable))
	b.wantCalls("wake before-the-restart n")
}

func TestACallEndsWhenTheSchedulerTakesTheNominationAway(t *testing.T) {
	b := newBooks(t)
	b.addNode("n", 1000)
	b.refuse(newPod("first", 1000), newPod("second", 1000))
	b.wantCalls("wake first n")
	b.show(newPod("first", 1000, nominated("n")), newPod("first", 1000))
	b.wantCalls("wake second n")
}

func TestRoomWakesAsManyPodsAsFitByPriority(t *testing.T) {
	b, tenant := newBooks(t), newPod("tenant", 1000, on("n", 0), priority(9))
	b.addNode("n", 1000)
	b.show(tenant)
	b.refuse(newPod("low", 500), newPod("high", 500, priority(2)), newPod("middle", 500, priority(1)))
	b.wantCalls()
	b.delete(tenant)
	b.wantCalls("wake high n", "wake middle n")
	b.wantCalls()
}

func TestAPodIsNotCalledWhereTheSchedulerWouldRefuseIt(t *testing.T) {
	b := newBooks(t)
	b.addNode("n", 1000)
	b.addNode("tainted", 1000)
	b.SetMachine(machine("tainted", corev1.Taint{Key: "reserved", Effect: corev1.TaintEffectNoSchedule}))
	b.refuse(newPod("hungry", 1, unschedulable, cpu("9")), newPod("choosy", 1, unschedulable, func(pod *corev1.Pod) {
		pod.Spec.NodeSelector = map[string]string{corev1.LabelHostname: "tainted"}
	}))
	b.wantCalls()
	b.SetMachine(machine("tainted"))
	b.wantCalls("wake choosy tainted")
}

func TestACallThatComesToNothingIsWithdrawnAndTheNextPodCalled(t *testing.T) {
	b := newBooks(t)
	b.addNode("n", 1000)
	b.refuse(newPod("first", 1000, unschedulable), newPod("second", 1000, unschedulable))
	b.wantCalls("wake first n")
	b.show(newPod("first", 1000, unschedulable, nominated("n")))
	b.wantCalls()
	b.clock.Step(holdTime + 1)
	b.wantCalls("withdraw first n")
	b.show(newPod("first", 1000, unschedulable))
	b.wantCalls("wake second n")
}

func TestACallThatFailsIsMadeAgain(t *testing.T) {
	b := newBooks(t)
	b.addNode("n", 1000)
	b.Doubt(b.reserve(b.store(newPod("doubted", 500)), "n"))
	b.refuse(newPod("waiting", 500, unschedulable))
	for _, call := range b.wantCalls("settle doubted ", "wake waiting n") {
		b.Retry(call)
	}
	b.wantCalls("settle doubted ", "wake waiting n")
	b.wantCalls()
}

func TestAPodIsCalledToFewNodesBeforeItRests(t *testing.T) {
	b := newBooks(t)
	for i := range 2 * maxCalls {
		b.addNode(fmt.Sprint(i), 1000)
	}
	b.refuse(newPod("pod", 500, unschedulable))
	var calls int
	for range 2 * maxCalls {
		calls += len(b.Calls())
		b.Choose(b.Pod("pod"), nil)
	}
	if calls != maxCalls {
		t.Errorf("the pod was called %d times, want %d", calls, maxCalls)
	}
}

func TestAPodThatTheSampleFailsIsCalledToItsNodeAndPreemptsNobody(t *testing.T) {
	b := newBooks(t)
	sample := make([]string, smallestSample)
	for i := range sample {
		sample[i] = fmt.Sprint(i)
		b.addNode(sample[i], 1000)
	}
	b.addNode("free", 2000)
	b.addNode("full", 2000)
	b.show(newPod("low", 2000, on("full", 0)))
	b.wantCalls()

	pod := b.store(newPod("pod", 1500, priority(1)))
	b.Choose(pod, sample)
	if victims := b.Correct(pod, proposal("full", "low")); len(victims) > 0 {
		t.Errorf("the victims are %v, though a node is free", victims)
	}
	b.wantCalls("wake pod free")
}
