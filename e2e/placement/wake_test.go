package placement

import (
	"testing"

	"github.com/gpuslice/gpuslice/e2e/internal/bookings"
	"github.com/gpuslice/gpuslice/e2e/internal/harness"
)

// These tests run alone, since any other pod's coming or going makes the
// scheduler try again by itself. Left alone it would wait for five minutes,
// which is longer than the harness does.

func TestAWaitingPodIsPlacedWhenACardIsUncordoned(t *testing.T) {
	p := newPool(t, 1, t4MiB)
	p.cordon(0, 0)
	p.known("cards are cordoned")
	pod := p.pod("waiting", bookings.Part(500))
	harness.Create(t, pod)
	awaitRefusal(t, pod, "cards are cordoned")
	p.cordon(0)
	harness.AwaitPod(t, pod, "bound", harness.Bound)
}

func TestAWaitingPodIsPlacedWhenAnotherLeaves(t *testing.T) {
	p := newPool(t, 1, t4MiB, t4MiB)
	leaver, waiting := p.pod("leaver", bookings.Part(600)), p.pod("waiting", bookings.Part(600))
	p.place(leaver, p.pod("stayer", bookings.Part(600)))
	harness.Create(t, waiting)
	awaitRefusal(t, waiting, "no card has 8946 MiB of memory free")
	harness.Must(t, harness.DeletePod(t.Context(), leaver))
	harness.AwaitPod(t, waiting, "bound", harness.Bound)
	if cardOf(waiting) != cardOf(leaver) {
		t.Errorf("the pod got %s, want the leaver's %s", cardOf(waiting), cardOf(leaver))
	}
}

func TestAPodFindsTheOneNodeThatTheSchedulersSampleMisses(t *testing.T) {
	// The scheduler offers 100 of these nodes a time. Each has the totals for the pod, and one has the card.
	p := newPool(t, 399, 10_000, 10_000)
	p.addNodes(1, 20_000)
	for _, name := range []string{"a", "b", "c"} {
		pod := p.pod(name, bookings.Memory(15_000))
		p.place(pod)
		if want := p.nodes[399].Name; pod.Spec.NodeName != want {
			t.Errorf("the pod is on %s, want %s", pod.Spec.NodeName, want)
		}
		harness.Must(t, harness.DeletePod(t.Context(), pod))
	}
}
