package placement

import (
	"syscall"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/e2e/internal/bookings"
	"github.com/gpuslice/gpuslice/e2e/internal/harness"
)

func TestReplicasThatMustKeepApartDoSoThroughARestartOfTheExtender(t *testing.T) {
	const nodes, cards = 3, 3 * cardsPerNode
	p := fullNodes(t, nodes)
	// The owner must exist, or the garbage collector deletes its pods.
	owner := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: p.name, Name: "replicas"}}
	harness.Create(t, owner)
	small := bookings.Part(100)
	record, err := share.Limits{Containers: []share.ContainerLimits{{Name: "main", Share: small}}, CardAntiAffinity: share.AntiAffinityRequired}.Encode()
	harness.Must(t, err)
	replica := func(pod *corev1.Pod) {
		pod.Annotations[share.LimitsAnnotation] = record
		pod.OwnerReferences = []metav1.OwnerReference{*metav1.NewControllerRef(owner, corev1.SchemeGroupVersion.WithKind("ConfigMap"))}
	}

	harness.Must(t, p.send("early-", cards/2, small, replica))
	harness.Must(t, harness.Cluster.Stop(t.Context(), "extender-0", syscall.SIGKILL))
	harness.Must(t, harness.Cluster.Resume("extender-0"))
	harness.Must(t, p.send("late-", cards/2, small, replica))
	p.settle(cards)
	pods, booked := p.audit()
	if len(booked) != cards {
		t.Errorf("%d replicas are on %d cards", cards, len(booked))
	}

	extra := p.pod("extra", small)
	replica(extra)
	harness.Create(t, extra)
	awaitRefusal(t, extra, "3 card-anti-affinity is required")
	harness.Must(t, harness.DeletePod(t.Context(), &pods[0]))
	harness.AwaitPod(t, extra, "bound", harness.Bound)
	if got, want := cardOf(extra), cardOf(&pods[0]); got != want {
		t.Errorf("the last replica is on %s, want the freed %s", got, want)
	}
}
