package card

import (
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/nodeagent/internal/podstore"
)

// resized is a scenario with the running pod "a", which was created with 100 MiB.
type resized struct {
	*scenario
	container  podstore.Container
	allocation share.Allocation
	// limit is the one that its gate or the driver has, unless moveErr refuses it.
	limit   int64
	moveErr error
}

func newResized() *resized {
	r := &resized{scenario: newScenario(), limit: 100}
	r.container = r.run("a", share.Use{MemoryMiB: 100}, v1alpha1.Enforcement{})
	r.allocation = r.container.Pod.Allocation
	return r
}

// show has the API server list the pod with its allocation, and a condition of that reason.
func (r *resized) show(reason string) {
	pod := &corev1.Pod{Spec: corev1.PodSpec{Containers: []corev1.Container{{Name: "main"}}}}
	pod.UID, pod.Annotations = "a", map[string]string{share.LimitsAnnotation: `{"version":1,"containers":[{"name":"main","cards":1,"memoryMiB":100}]}`}
	pod.Annotations[share.AllocationAnnotation], _ = r.allocation.Encode()
	pod.Status.Conditions = []corev1.PodCondition{share.ResizeStatus{Reason: reason}.Condition()}
	r.pods.Observe(pod)
}

func (r *resized) book(mib int64) {
	r.allocation = r.allocation.InForce(share.ResizeStatus{Reason: share.ResizeDone}).
		Toward(map[string][]share.Grant{"main": {{UUID: uuid, Use: share.Use{MemoryMiB: mib}}}})
	r.show(share.ResizeApplying)
}

// move answers the calls that are in flight.
func (r *resized) move() {
	for i := slices.IndexFunc(r.actions, is[MoveLimits]); i >= 0; i = slices.IndexFunc(r.actions, is[MoveLimits]) {
		result := MovedLimits{MoveLimits: r.actions[i].(MoveLimits)}
		if r.actions = slices.Delete(r.actions, i, i+1); r.moveErr == nil {
			r.limit = result.MoveLimits["a"]
		} else {
			result.Errs = map[string]error{"a": r.moveErr}
		}
		r.step(result)
	}
}

// after checks the state after that many samples.
func (r *resized) after(t *testing.T, samples int, reason string, limit int64) {
	t.Helper()
	for range samples {
		r.tick(1)
		r.move()
	}
	expect(t, "reason", r.state.Progress("a").Reason, reason)
	expect(t, "limit", r.limit, limit)
	expect(t, "kills", len(only[Kill](r.actions)), 0)
}

func TestAGrowthIsDoneOnceTheLimitHasMoved(t *testing.T) {
	r := newResized()
	r.book(300)
	r.moveErr = errDriver
	r.after(t, 2, share.ResizeError, 100)
	expectText(t, r.state.Progress("a").Detail, "has not taken its limit of 300 MiB")
	r.moveErr = nil
	r.after(t, 1, share.ResizeDone, 300)
	r.hold("a", 1, 250*share.MiB)
	r.after(t, 2, share.ResizeDone, 300)

	r.actions = nil
	r.tick(10)
	expect(t, "calls and writes at rest", len(only[MoveLimits](r.actions))+len(only[Publish](r.actions)), 0)
}

func TestAShrinkWaitsForTheUseAndKillsNobodyInTransit(t *testing.T) {
	r := newResized()
	r.book(300)
	r.hold("a", 1, 250*share.MiB)
	r.after(t, 1, share.ResizeDone, 300)
	r.book(200)
	r.after(t, 5, share.ResizeInUse, 300)
	expectText(t, r.state.Progress("a").Detail, "used 250 MiB")

	// An allocation that passed the gate just before it was lowered.
	r.hold("a", 1, 150*share.MiB)
	r.after(t, 1, share.ResizeApplying, 200)
	r.hold("a", 1, 280*share.MiB)
	r.after(t, 1, share.ResizeInUse, 300)

	r.hold("a", 1, 150*share.MiB)
	r.after(t, fitSamples, share.ResizeApplying, 200)
	r.after(t, 1, share.ResizeDone, 200)
	r.show(share.ResizeDone)
	r.hold("a", 1, 201*share.MiB)
	r.tick(1)
	expect(t, "kills past the new limit", len(only[Kill](r.actions)), 1)
}

func TestAContainerThatWasCreatedBeforeAResizeStartsWithTheNewLimit(t *testing.T) {
	r := newResized()
	r.book(300)
	r.after(t, 1, share.ResizeDone, 300)
	r.limit = 100
	r.step(ContainerStarting{Container: r.container, Deadline: r.in.Now.Add(time.Second)})
	r.after(t, 1, share.ResizeDone, 300)
}

func TestANewAgentGivesTheAPIServerTimeToTellOfAGrowth(t *testing.T) {
	start := func() *resized {
		r := newResized()
		r.pods = podstore.New()
		r.pods.SetCard(uuid, 1000)
		r.pods.SetRunning(r.running)
		r.hold("a", 1, 250*share.MiB)
		r.after(t, 50, "", 100)
		return r
	}
	r := start()
	r.book(300)
	r.pods.MarkSynced()
	r.after(t, 50, share.ResizeDone, 300)

	r = start()
	r.tick(11)
	expect(t, "kills while the API server stays away", len(only[Kill](r.actions)), 1)
}
