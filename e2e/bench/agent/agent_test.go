// Package agent measures the node agent, as a pod of the sandbox, on eight simulated cards.
package agent

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/prometheus/procfs"
	corev1 "k8s.io/api/core/v1"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/e2e/internal/driver"
	"github.com/gpuslice/gpuslice/e2e/internal/harness"
	"github.com/gpuslice/gpuslice/e2e/internal/observe"
	"github.com/gpuslice/gpuslice/e2e/internal/sandbox"
)

const (
	cards, podsPerCard = 8, 8
	window             = 20 * time.Second
)

func TestMain(m *testing.M) {
	if flag.Parse(); flag.Lookup("test.bench").Value.String() == "" {
		return
	}
	config := driver.Config{Version: driver.Default().Version}
	for i := range cards {
		card := driver.T4(i)
		card.Name += fmt.Sprint(" slot", i)
		config.Cards = append(config.Cards, card)
	}
	audit, err := auditArgs()
	if err != nil {
		log.Fatal(err)
	}
	defer os.RemoveAll(auditDir)
	harness.Main(m, sandbox.Options{Mode: sandbox.WithKubelet, Driver: &config, APIServerArgs: audit},
		sandbox.Release{Set: []string{"webhook.replicas=1", "scheduler.replicas=1"}})
}

// BenchmarkIdle is the cost of a node with no share.
func BenchmarkIdle(b *testing.B) {
	time.Sleep(2 * time.Second)
	reportCost(b, 2*window)
}

// BenchmarkFullNode is the cost of 64 busy containers: with equal shares, and
// then with one on each card so large that the other 56 are throttled.
func BenchmarkFullNode(b *testing.B) {
	namespace := harness.Namespace(b)
	fill := func(name, part string, perCard int) (pods []*corev1.Pod) {
		for card := range cards {
			for i := range perCard {
				pods = append(pods, busy(namespace, fmt.Sprintf("%s-%d-%d", name, card, i), card, part, "100"))
			}
		}
		start(b, pods...)
		return pods
	}
	small := fill("small", "5%", podsPerCard)
	measure := func(b *testing.B) {
		time.Sleep(10 * time.Second)
		before := throttled(b)
		reportCost(b, window)
		b.ReportMetric((throttled(b)-before)/window.Seconds(), "paused-s/s")
	}
	b.Run("none throttled", measure)

	for card := range cards {
		harness.Must(b, harness.DeletePod(b.Context(), small[card*podsPerCard]))
	}
	fill("large", "60%", 1)
	b.Run("56 throttled", measure)
}

// BenchmarkShares is what containers get of a card in the first 30 s after all have started, and what the agent then costs.
func BenchmarkShares(b *testing.B) {
	namespace := harness.Namespace(b)
	start(b,
		busy(namespace, "quarter", 0, "25%", "100"), busy(namespace, "rest", 0, "75%", "100"),
		busy(namespace, "alone", 1, "25%", "100"),
		busy(namespace, "heavy", 2, "25%", "100"), busy(namespace, "light", 2, "75%", "10"),
		busy(namespace, "queued", 3, "25%", "100", "--ahead", "500ms"), busy(namespace, "beside-queued", 3, "75%", "100"))
	from := observe.State(b)
	reportCost(b, 30*time.Second)
	to := observe.State(b)
	for _, pod := range []string{"quarter", "rest", "alone", "heavy", "light", "queued", "beside-queued"} {
		b.ReportMetric(observe.Percent(from, to, pod), "%-"+pod)
	}
	reportGuard(b)
}

// BenchmarkCrowd is what a booking of all compute gets beside busy pods that booked none, once the pauses have settled.
func BenchmarkCrowd(b *testing.B) {
	namespace, sizes := harness.Namespace(b), []int{5, 20}
	var pods []*corev1.Pod
	for card, size := range sizes {
		for i := range size + 1 {
			pod := busy(namespace, fmt.Sprintf("crowd%d-%d", size, i), card, "", "100")
			if pod.Annotations[string(share.ResourceMemory)] = "600Mi"; i == 0 {
				pod.Annotations[string(share.ResourceCompute)] = "100"
			}
			pods = append(pods, pod)
		}
	}
	start(b, pods...)
	time.Sleep(window)
	from := observe.State(b)
	time.Sleep(30 * time.Second)
	to := observe.State(b)
	b.ReportMetric(0, "ns/op")
	for _, size := range sizes {
		b.ReportMetric(observe.Percent(from, to, fmt.Sprintf("crowd%d-0", size)), fmt.Sprintf("%%-beside-%d", size))
	}
}

// reportGuard reports the memory that the agent's thaw guard does not share with the agent.
func reportGuard(b *testing.B) {
	proc, err := procfs.NewFS(harness.Cluster.HostPath("/proc"))
	harness.Must(b, err)
	all, err := proc.AllProcs()
	harness.Must(b, err)
	for _, p := range all {
		if line, _ := p.CmdLine(); slices.Equal(line, []string{"gpuslice-thaw-guard"}) {
			status, err := p.NewStatus()
			harness.Must(b, err)
			b.ReportMetric(float64(status.RssAnon)/share.MiB, "MiB-guard")
		}
	}
}

// BenchmarkKill is the time from passing the limit to being dead, with overruns spread over the loop's interval.
func BenchmarkKill(b *testing.B) {
	const overruns = 20
	namespace := harness.Namespace(b)
	var pods []*corev1.Pod
	for i := range overruns {
		after := 5*time.Second + time.Duration(i)*time.Second/overruns
		// One MiB past the limit, on cards that have room for it.
		pods = append(pods, harness.Pod(namespace, fmt.Sprint("greedy-", i), "15%", "--after", after.String(), "--call", "unseen", "--memory", "2300Mi"))
		harness.Create(b, pods[i])
	}
	var delays []float64
	for _, pod := range pods {
		p := harness.AwaitProcess(b, pod, func(p driver.Process) bool { return !p.Ended.IsZero() })
		if p.Bytes == 0 {
			b.Fatalf("%s never had its memory", pod.Name)
		}
		delays = append(delays, p.Ended.Sub(p.MemoryChanged).Seconds())
	}
	slices.Sort(delays)
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(delays[overruns/2], "s-median")
	b.ReportMetric(delays[overruns-1], "s-max")
}

func busy(namespace, name string, card int, part, wants string, args ...string) *corev1.Pod {
	pod := harness.Pod(namespace, name, part, append(args, "--memory", "512Mi", "--busy", wants)...)
	pod.Annotations[share.ModelsAnnotation] = fmt.Sprint("slot", card)
	return pod
}

func start(b *testing.B, pods ...*corev1.Pod) {
	for _, pod := range pods {
		harness.Create(b, pod)
	}
	for _, pod := range pods {
		harness.AwaitProcess(b, pod, func(p driver.Process) bool { return p.Bytes > 0 })
	}
}

func throttled(b *testing.B) (seconds float64) {
	harness.Eventually(b, "the agent's metrics", func(ctx context.Context) (err error) {
		seconds, err = observe.Metric(ctx, "gpuslice_container_throttled_seconds_total")
		return err
	})
	return seconds
}

// reportCost reports the agent's CPU time over a while, and the most memory that it has ever had resident.
func reportCost(b *testing.B, over time.Duration) {
	agent := observe.Agent(b)
	before, start := cpuTime(b, agent), time.Now()
	time.Sleep(over)
	used := cpuTime(b, agent) - before
	status, err := agent.NewStatus()
	harness.Must(b, err)
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(100*used.Seconds()/time.Since(start).Seconds(), "%-core")
	b.ReportMetric(float64(status.VmHWM)/share.MiB, "MiB-peak")
}

// cpuTime sums the scheduler's figures for all threads, which unlike the process's own are finer than a clock tick.
func cpuTime(b *testing.B, process procfs.Proc) (sum time.Duration) {
	proc, err := procfs.NewFS(harness.Cluster.HostPath("/proc"))
	harness.Must(b, err)
	threads, err := proc.AllThreads(process.PID)
	for _, thread := range threads {
		stat, statErr := thread.Schedstat()
		sum, err = sum+time.Duration(stat.RunningNanoseconds), errors.Join(err, statErr)
	}
	harness.Must(b, err)
	return sum
}
