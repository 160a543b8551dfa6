package gate

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/e2e/internal/driver"
	"github.com/gpuslice/gpuslice/e2e/internal/harness"
	"github.com/gpuslice/gpuslice/e2e/internal/observe"
)

func TestAShareBehavesLikeASmallerCard(t *testing.T) {
	namespace := begin(t)
	for name, test := range map[string]func(*testing.T, string){
		"an allocation past it fails and the owner is told": testRefusal,
		"a program that frees its cache goes on":            testCache,
		"each card has its own limit":                       testTwoCards,
		"a whole card has no gate":                          testWholeCard,
		"a policy of Warn refuses and hides nothing":        testWarn,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, namespace)
		})
	}
}

func sizes(totalMiB, usedMiB int) string {
	return fmt.Sprintf("total %d MiB, free %d MiB", totalMiB, totalMiB-reserveMiB-usedMiB)
}

func testRefusal(t *testing.T, namespace string) {
	pod := podWith(namespace, "greedy", "4Gi", "--memory", "1Gi", "--grow", "1Gi", "--every", "10ms", "--keep-going", "--info")
	create(t, pod)
	awaitLog(t, pod, "holding 3072 MiB", "allocation of 1024 MiB failed: out of memory", sizes(4096, 3072))
	harness.Eventually(t, "the Event", func(ctx context.Context) error {
		events, err := harness.Events(ctx, pod)
		for _, e := range events {
			if e.Reason == "GPUMemoryRefused" && strings.Contains(e.Message, "1024 MiB") && strings.Contains(e.Message, "3072") && strings.Contains(e.Message, "4096 MiB") {
				return nil
			}
		}
		return errors.Join(fmt.Errorf("there are %+v", events), err)
	})
	// An exec shares the limit, by whichever call it allocates, and can have all that is shown as free.
	for _, call := range []string{"alloc", "alloc32", "heap"} {
		got := execIn(t, pod, "gpuload", "--call", call, "--memory", fmt.Sprint(1024-reserveMiB, "Mi"), "--grow", "2Mi", "--every", "1ms")
		if !strings.Contains(got, fmt.Sprintf("holding %d MiB", 1024-reserveMiB)) || !strings.Contains(got, "allocation of 2 MiB failed: out of memory") {
			t.Errorf("allocating by %s gave %q", call, got)
		}
		harness.Eventually(t, "the exec's memory to be free", func(context.Context) error {
			if got := execIn(t, pod, "gpuload", "--call", call, "--info"); !strings.Contains(got, sizes(4096, 3072)) {
				return fmt.Errorf("asking by %s gave %q", call, got)
			}
			return nil
		})
	}
	expectUnharmed(t, pod)
}

func testCache(t *testing.T, namespace string) {
	pod := podWith(namespace, "cached", "4Gi", "--cache", "3Gi", "--memory", "2Gi")
	create(t, pod)
	awaitLog(t, pod, "freeing the cache", "holding 2048 MiB")
	expectUnharmed(t, pod)
}

func testTwoCards(t *testing.T, namespace string) {
	pod := podWith(namespace, "two-cards", "4Gi", "--card", "0", "--memory", "1536Mi")
	pod.Annotations[string(share.ResourceCards)] = "2"
	create(t, pod)
	awaitLog(t, pod, "holding 1536 MiB")
	for _, call := range []string{"alloc", "heap"} {
		if got := execIn(t, pod, "gpuload", "--call", call, "--info"); !strings.Contains(got, sizes(2048, 1536)) || !strings.Contains(got, sizes(2048, 0)) {
			t.Errorf("asking by %s gave %q", call, got)
		}
	}
	for card, want := range map[string]string{"0": "holding 256 MiB", "1": "holding 1792 MiB"} {
		got := execIn(t, pod, "gpuload", "--card", card, "--memory", "256Mi", "--grow", "256Mi", "--every", "1ms")
		if !regexp.MustCompile(want + "\n.*out of memory").MatchString(got) {
			t.Errorf("growing on card %s gave %q", card, got)
		}
	}
	expectUnharmed(t, pod)
}

func expectNoGate(t *testing.T, pod *corev1.Pod) {
	t.Helper()
	harness.AwaitPod(t, pod, "running", harness.Running)
	if found := gateOf(t, pod); len(found) > 0 {
		t.Errorf("pod %s has the gate %v", pod.Name, found)
	}
}

func testWholeCard(t *testing.T, namespace string) {
	pod := wholeCardPod(namespace, "whole", "--memory", "14910Mi")
	create(t, pod)
	awaitLog(t, pod, "holding 14910 MiB")
	expectNoGate(t, pod)
}

func testWarn(t *testing.T, _ string) {
	policy := &v1alpha1.GPUPolicy{Spec: v1alpha1.GPUPolicySpec{Enforcement: v1alpha1.Enforcement{Memory: v1alpha1.MemoryWarn}}}
	policy.Namespace, policy.Name = harness.Namespace(t), "warn"
	create(t, policy)
	pod := podWith(policy.Namespace, "warned", "1Gi", "--memory", "1536Mi", "--info")
	harness.Eventually(t, "the policy to apply", func(ctx context.Context) error {
		admitted := pod.DeepCopy()
		if err := harness.Cluster.Client.Create(ctx, admitted, client.DryRunAll); !strings.Contains(admitted.Annotations[share.LimitsAnnotation], "Warn") {
			return errors.Join(fmt.Errorf("a pod gets %v", admitted.Annotations), err)
		}
		return nil
	})
	create(t, pod)
	awaitLog(t, pod, "holding 1536 MiB", "total 14910 MiB")
	expectNoGate(t, pod)
}

func TestThreadsThatRaceForAShareNeverPassIt(t *testing.T) {
	namespace := begin(t)
	// A slow driver leaves a long time in which an allocation is granted and NVML does not show it.
	setAllocationTime := func(d time.Duration) {
		harness.Must(t, harness.Driver(t).Update(func(c *driver.Config) { c.AllocationTime = d }))
	}
	setAllocationTime(5 * time.Millisecond)
	defer setAllocationTime(0)
	racing := []string{"--processes", "4", "--threads", "8", "--keep-going"}
	growing := podWith(namespace, "growing", "1Gi", append(racing, "--memory", "16Mi", "--grow", "16Mi", "--every", "1ms")...)
	looping := podWith(namespace, "looping", "1Gi", append(racing, "--memory", "336Mi", "--loop", "--every", "100ms", "--for", "5s")...)
	create(t, growing, looping)

	harness.Eventually(t, "each thread to be refused", func(ctx context.Context) error {
		log, err := harness.Logs(ctx, growing, "main")
		if refused := strings.Count(log, "out of memory"); refused != 4*8 {
			return errors.Join(fmt.Errorf("%d are", refused), err)
		}
		return nil
	})
	expectUnharmed(t, growing)
	harness.AwaitPod(t, looping, "ended", func(p *corev1.Pod) bool {
		return p.Status.Phase == corev1.PodSucceeded || p.Status.Phase == corev1.PodFailed
	})
	if log := awaitLog(t, looping, "loop: "); looping.Status.Phase != corev1.PodSucceeded || !regexp.MustCompile(`[1-9]\d* refused`).MatchString(log) {
		t.Errorf("the loop has %s, and wrote %s", looping.Status.Phase, log)
	}
	peaks := map[string]uint64{}
	for _, card := range observe.State(t).Cards {
		for pod, bytes := range card.PeakBytes {
			peaks[pod] += bytes / driver.MiB
		}
	}
	if room := uint64(1024 - reserveMiB); peaks[growing.Name] != room || peaks[looping.Name] > room {
		t.Errorf("the peaks in MiB are %v, and there is room for %d", peaks, room)
	}
}
