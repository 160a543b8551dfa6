// Package mainjob follows a share from admission to enforcement, on a real
// kubelet with the chart's default values.
package mainjob

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/e2e/internal/driver"
	"github.com/gpuslice/gpuslice/e2e/internal/harness"
	"github.com/gpuslice/gpuslice/e2e/internal/sandbox"
)

func TestMain(m *testing.M) { harness.Main(m, sandbox.Options{}, sandbox.Release{}) }

func TestNineQuartersOnTwoCards(t *testing.T) {
	namespace := harness.Namespace(t)
	pods := make([]*corev1.Pod, 9)
	for i := range pods {
		pods[i] = harness.Pod(namespace, fmt.Sprint("quarter-", i), "0.25", "--memory", "3Gi")
		harness.Create(t, pods[i])
	}

	var placed []*corev1.Pod
	var ninth *corev1.Pod
	harness.Eventually(t, "eight pods to be placed and one refused", func(ctx context.Context) error {
		placed, ninth = nil, nil
		for _, pod := range pods {
			if err := harness.Cluster.Client.Get(ctx, client.ObjectKeyFromObject(pod), pod); err != nil {
				return err
			}
			if harness.Bound(pod) {
				placed = append(placed, pod)
			} else if harness.Condition(pod, corev1.PodScheduled).Reason == corev1.PodReasonUnschedulable {
				ninth = pod
			}
		}
		if len(placed) != 8 || ninth == nil {
			return fmt.Errorf("%d are placed", len(placed))
		}
		return nil
	})
	if reason := harness.Condition(ninth, corev1.PodScheduled).Message; !strings.Contains(reason, "Insufficient gpuslice.dev/compute") {
		t.Errorf("the ninth pod waits because %q, which does not name what is short", reason)
	}
	perCard := map[string]int{}
	for _, pod := range placed {
		perCard[cardOf(t, pod)]++
	}
	if diff := cmp.Diff([]int{4, 4}, slices.Collect(maps.Values(perCard))); diff != "" {
		t.Errorf("pods on each card (-want +got):\n%s", diff)
	}

	t.Run("each sees only its own card", func(t *testing.T) {
		harness.NeedKubelet(t)
		for _, pod := range placed {
			harness.ExpectCards(t, pod, "main", cardOf(t, pod))
		}
	})

	deleted := time.Now()
	harness.Must(t, harness.DeletePod(t.Context(), placed[0]))
	harness.AwaitPod(t, ninth, "placed", harness.Bound)
	if got, want := cardOf(t, ninth), cardOf(t, placed[0]); got != want {
		t.Errorf("the ninth pod is on %s, want the freed %s", got, want)
	}
	t.Run("the ninth starts promptly", func(t *testing.T) {
		harness.NeedKubelet(t)
		process := harness.AwaitProcess(t, ninth, func(driver.Process) bool { return true })
		expectWithin(t, "from the deletion to the ninth pod's use of its card", process.Started.Sub(deleted), 5*time.Second)
	})
}

func TestOverrunIsRefusedAndNothingIsKilled(t *testing.T) {
	harness.NeedKubelet(t)
	greedy := harness.Pod(harness.Namespace(t), "refused", "0.25", "--memory", "3Gi", "--grow", "1Gi", "--every", "1ms", "--keep-going")
	harness.Create(t, greedy)
	awaitEvent(t, greedy, "GPUMemoryRefused", "Refused 1024 MiB", "it held 3072 MiB", "the limit is 3727 MiB")
	if process := harness.AwaitProcess(t, greedy, func(driver.Process) bool { return true }); !process.Ended.IsZero() || process.Bytes != 3<<30 {
		t.Errorf("its process should run on with what it had: %+v", process)
	}
}

// Both pods take their memory by a route that the gate cannot see.
func TestOverrunIsKilledAndNeighbourRunsOn(t *testing.T) {
	harness.NeedKubelet(t)
	namespace := harness.Namespace(t)
	neighbour := harness.Pod(namespace, "neighbour", "0.25", "--call", "unseen", "--memory", "3727Mi")
	harness.Create(t, neighbour)
	harness.AwaitPod(t, neighbour, "running", harness.Running)
	greedy := harness.Pod(namespace, "greedy", "0.25", "--call", "unseen", "--memory", "4Gi")
	harness.Create(t, greedy)

	process := harness.AwaitProcess(t, greedy, func(p driver.Process) bool { return !p.Ended.IsZero() })
	expectWithin(t, "from the overrun to the kill", process.Ended.Sub(process.MemoryChanged), 2*time.Second)
	harness.AwaitPod(t, greedy, "killed", func(pod *corev1.Pod) bool { return pod.Status.Phase == corev1.PodFailed })
	awaitEvent(t, greedy, "GPUMemoryKilled", "gpuload", "4096 MiB", "3727 MiB")

	if cardOf(t, greedy) != cardOf(t, neighbour) {
		t.Error("the two pods were not packed onto one card")
	}
	if process := harness.AwaitProcess(t, neighbour, func(driver.Process) bool { return true }); !process.Ended.IsZero() {
		t.Error("the neighbour, which uses exactly its share, was killed too")
	}
}

func TestDeploymentsPodsShareACard(t *testing.T) {
	namespace := harness.Namespace(t)
	template := harness.Pod("", "", "1/3", "--memory", "4Gi")
	template.Labels["app"], template.Spec.RestartPolicy = "thirds", corev1.RestartPolicyAlways
	harness.Create(t, &appsv1.Deployment{
		ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: "thirds"},
		Spec: appsv1.DeploymentSpec{
			Replicas: new(int32(3)),
			Selector: &metav1.LabelSelector{MatchLabels: template.Labels},
			Template: corev1.PodTemplateSpec{ObjectMeta: template.ObjectMeta, Spec: template.Spec},
		},
	})

	var pods corev1.PodList
	harness.Eventually(t, "three pods to be placed", func(ctx context.Context) error {
		err := harness.Cluster.Client.List(ctx, &pods, client.InNamespace(namespace), client.MatchingFields{"spec.nodeName": sandbox.NodeName})
		if len(pods.Items) != 3 {
			return errors.Join(fmt.Errorf("%d are", len(pods.Items)), err)
		}
		return nil
	})
	card := cardOf(t, &pods.Items[0])
	for _, pod := range pods.Items {
		want := []share.Grant{{UUID: card, Use: share.Use{MemoryMiB: 4970, ComputeMilli: 333}}}
		if diff := cmp.Diff(want, harness.Grants(t, &pod, "main")); diff != "" {
			t.Errorf("%s's allocation (-want +got):\n%s", pod.Name, diff)
		}
	}
	harness.NeedKubelet(t)
	for _, pod := range pods.Items {
		harness.ExpectCards(t, &pod, "main", card)
	}
}

func TestPodWithoutGPUComesThroughUnchanged(t *testing.T) {
	admit := func(namespace string) *corev1.Pod {
		pod := harness.Pod(namespace, "plain", "")
		pod.Spec.AutomountServiceAccountToken = new(false) // Its volume's name is random.
		harness.Eventually(t, "the pod to be admitted", func(ctx context.Context) error {
			return harness.Cluster.Client.Create(ctx, pod, client.DryRunAll)
		})
		return &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Labels: pod.Labels, Annotations: pod.Annotations}, Spec: pod.Spec}
	}
	// The webhook never sees kube-system.
	if diff := cmp.Diff(admit("kube-system"), admit(harness.Namespace(t))); diff != "" {
		t.Errorf("the webhook changed the pod (-without +with):\n%s", diff)
	}
}

func TestBadRequestIsRefusedWithFieldAndFix(t *testing.T) {
	pod := harness.Pod(harness.Namespace(t), "bad", "")
	pod.Annotations[string(share.ResourceMemory)] = "8192"
	err := harness.Cluster.Client.Create(t.Context(), pod)
	if err == nil || !containsAll(err.Error(), "gpuslice.dev/memory", "8192Mi") {
		t.Errorf("got %v, want a refusal that names gpuslice.dev/memory and suggests 8192Mi", err)
	}
}

func cardOf(t *testing.T, pod *corev1.Pod) string {
	t.Helper()
	grants := harness.Grants(t, pod, "main")
	if len(grants) != 1 {
		t.Fatalf("%s has the cards %v, want one", pod.Name, grants)
	}
	return grants[0].UUID
}

func expectWithin(t *testing.T, what string, took, promised time.Duration) {
	t.Helper()
	t.Logf("%s: %s", what, took)
	if took > promised {
		t.Errorf("%s took %s, want at most %s", what, took, promised)
	}
}

func containsAll(text string, parts ...string) bool {
	return !slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(text, part) })
}
