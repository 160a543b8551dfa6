package placement

import (
	"context"
	"errors"
	"fmt"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/e2e/internal/bookings"
	"github.com/gpuslice/gpuslice/e2e/internal/harness"
)

func selecting(app string) *metav1.LabelSelector {
	return &metav1.LabelSelector{MatchLabels: map[string]string{"app": app}}
}

// preempt creates an urgent pod, plays the kubelet for the pods that are told to leave, and returns those.
func (p *pool) preempt(urgent *corev1.Pod, expected int) map[string]*corev1.Pod {
	p.t.Helper()
	harness.Create(p.t, urgent)
	victims := map[string]*corev1.Pod{}
	harness.Eventually(p.t, "the urgent pod to be bound", func(ctx context.Context) error {
		pods, _ := p.audit()
		var leaving []*corev1.Pod
		for i := range pods {
			if pod := &pods[i]; pod.UID == urgent.UID {
				*urgent = *pod
			} else if pod.DeletionTimestamp != nil {
				leaving, victims[pod.Name] = append(leaving, pod), pod
			}
		}
		if harness.Bound(urgent) {
			return nil
		}
		// Victims take a while to stop, so none goes before all that are expected have been told.
		if urgent.Status.NominatedNodeName != "" && len(victims) >= expected {
			for _, pod := range leaving {
				harness.Must(p.t, harness.DeletePod(ctx, pod))
			}
		}
		return errors.New(refusal(urgent))
	})
	for _, victim := range victims {
		if reason := harness.Condition(victim, corev1.DisruptionTarget).Reason; reason != corev1.PodReasonPreemptionByScheduler {
			p.t.Errorf("pod %s left for the reason %q", victim.Name, reason)
		}
	}
	return victims
}

func TestVictimsFreeOneCardAndNobodyElseLeaves(t *testing.T) {
	t.Parallel()
	p := newPool(t, 1, t4MiB, t4MiB)
	// Spreading alternates the cards, so the scheduler's own victims, the last to come, sit on both.
	for i := range 8 {
		pod := p.pod(fmt.Sprint("low-", i), bookings.Part(250))
		pod.Spec.SchedulerName = share.ProfileSpread
		p.place(pod)
	}
	urgent := p.urgent("urgent", bookings.Part(1000))
	checkVictims(t, p.preempt(urgent, 4), urgent, 4)
}

func TestPreemptionWorksWhereOnlyTheCardsAreFull(t *testing.T) {
	t.Parallel()
	p := newPool(t, 1, t4MiB, t4MiB)
	p.place(p.pod("low-0", bookings.Part(600)), p.pod("low-1", bookings.Part(600)))
	// The node's totals have room, so the scheduler sees no reason to preempt.
	urgent := p.urgent("urgent", bookings.Memory(8192))
	checkVictims(t, p.preempt(urgent, 1), urgent, 1)
}

func checkVictims(t *testing.T, victims map[string]*corev1.Pod, urgent *corev1.Pod, count int) {
	t.Helper()
	cards := map[string]int{}
	for _, victim := range victims {
		cards[cardOf(victim)]++
	}
	if diff := cmp.Diff(map[string]int{cardOf(urgent): count}, cards); diff != "" {
		t.Errorf("victims by card (-want +got):\n%s", diff)
	}
}
