package node

import (
	"context"
	"fmt"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/e2e/internal/driver"
	"github.com/gpuslice/gpuslice/e2e/internal/harness"
	"github.com/gpuslice/gpuslice/e2e/internal/observe"
	"github.com/gpuslice/gpuslice/e2e/internal/sandbox"
)

// hangingCalls holds the first driver call of each thing that the agent does with a card.
var hangingCalls = []string{
	"nvmlDeviceGetHandleByIndex", "nvmlDeviceGetUUID", "nvmlDeviceGetComputeRunningProcesses",
	"nvmlDeviceGetUtilizationRates", "nvmlDeviceSetMemoryLimits", "nvmlDeviceGetMemoryLimits",
}

// testCardHangs leaves the card hung until the agent restarts.
func testCardHangs(t *testing.T, namespace string) {
	awaitGPUNode(t, sandbox.NodeName, card(uuid("hung")), "Ready Driver")
	changeCard(t, "hung", func(c *driver.Card) {
		c.Slow = map[string]time.Duration{}
		for _, call := range hangingCalls {
			c.Slow[call] = time.Hour
		}
	})
	defer changeCard(t, "hung", func(c *driver.Card) { c.Slow = nil })
	calls := func() (sum int) {
		for _, c := range observe.State(t).Cards {
			for _, call := range hangingCalls {
				if c.UUID == uuid("hung") {
					sum += c.Calls[call]
				}
			}
		}
		return sum
	}
	threads := func() int {
		stat, err := observe.Agent(t).Stat()
		harness.Must(t, err)
		return stat.NumThreads
	}
	callsBefore, threadsBefore := calls(), threads()

	// These were placed before the card was known to hang.
	stranded := []*corev1.Pod{forged(t, "hung", "stranded-one", 2048, nil), forged(t, "hung", "stranded-two", 2048, nil)}
	for _, pod := range stranded {
		harness.AwaitPod(t, pod, "running", harness.Running)
	}
	beside := podOn("limited", namespace, "beside-a-hung-card", "1Gi", "--memory", "2Gi", "--keep-going")
	create(t, beside)
	defer remove(t, beside)
	harness.AwaitProcess(t, beside, func(p driver.Process) bool { return p.FailedAllocations > 0 })
	awaitGPUNode(t, sandbox.NodeName, card(uuid("hung")), "Unhealthy", "has not answered")
	awaitCondition(t, stranded[0], share.ConditionWeakEnforcement, "the card does not answer")

	// Each fault asks for a probe. None may take another thread, or hide another card's fault.
	const faults, doubleBitError = 300, 48
	for range faults {
		harness.Must(t, harness.Driver(t).Xid(uuid("hung"), doubleBitError))
	}
	harness.Must(t, harness.Driver(t).Xid(uuid("faulty"), doubleBitError))
	awaitGPUNode(t, sandbox.NodeName, card(uuid("faulty")), "Unhealthy", "Xid 48")
	awaitSamples(t, "limited", 2)

	hung, grown := calls()-callsBefore, threads()-threadsBefore
	t.Logf("%d calls hang, and the agent has gone from %d threads to %d", hung, threadsBefore, threadsBefore+grown)
	// Go also starts threads as the other cards' calls overlap, a few for each card at most.
	if hung > len(hangingCalls) || grown >= faults/2 {
		t.Error("the hung card takes ever more threads")
	}
	harness.Eventually(t, "no container to have lost its card", func(ctx context.Context) error {
		for _, pod := range append(stranded, beside) {
			events, err := harness.Events(ctx, pod)
			if err != nil {
				return err
			}
			for _, e := range events {
				if e.Reason == "GPUCardMissing" || e.Reason == "Failed" {
					return fmt.Errorf("pod %s: %s", pod.Name, e.Message)
				}
			}
		}
		return nil
	})
}
