package gate

import (
	"encoding/json"
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/prometheus/procfs"
	corev1 "k8s.io/api/core/v1"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/e2e/internal/harness"
)

// BenchmarkCost compares a share with a whole card, which has no gate. It reports what the gate adds to the median
// of each kind of call, and then the memory and the CPU time of the gate and its standby while kernels run.
func BenchmarkCost(b *testing.B) {
	namespace := begin(b)
	gated, plain := podWith(namespace, "gated", "2Gi", "--memory", "1Gi"), wholeCardPod(namespace, "plain", "--memory", "1Gi")
	busy := podWith(namespace, "busy", "2Gi", "--memory", "1Gi", "--busy", "100")
	start := func(pod *corev1.Pod) {
		create(b, pod)
		awaitLog(b, pod, "holding")
		harness.AwaitPod(b, pod, "running", harness.Running)
	}
	start(gated)
	start(plain)
	costIn := func(pod *corev1.Pod) (medians map[string]time.Duration) {
		output := execIn(b, pod, "inspect", "cost")
		if err := json.Unmarshal([]byte(output), &medians); err != nil {
			b.Fatal(output)
		}
		return medians
	}
	const rounds = 5
	added := map[string][]time.Duration{}
	for range rounds {
		without := costIn(plain)
		for call, with := range costIn(gated) {
			added[call] = append(added[call], with-without[call])
		}
	}
	b.ReportMetric(0, "ns/op")
	for call, all := range added {
		slices.Sort(all)
		b.ReportMetric(float64(all[rounds/2])/1e3, "µs-more/"+call)
		b.Logf("%s: %v", call, all)
	}

	var private uint64
	for _, p := range awaitGate(b, gated, "gpuslice-gate", 0) {
		memory, err := p.ProcSMapsRollup()
		harness.Must(b, err)
		private += memory.PrivateClean + memory.PrivateDirty
	}
	b.ReportMetric(float64(private)/share.MiB, "MiB-private")

	start(busy)
	time.Sleep(2 * time.Second)
	const window = 20 * time.Second
	processes := awaitGate(b, busy, "gpuslice-gate", 0)
	before := cpuTime(b, processes)
	time.Sleep(window)
	b.ReportMetric(float64(cpuTime(b, processes)-before)/1e3/window.Seconds(), "µs-CPU/s-of-kernels")
}

func cpuTime(b *testing.B, processes map[string]procfs.Proc) (sum time.Duration) {
	for _, p := range processes {
		threads, err := nodeProc(b).AllThreads(p.PID)
		for _, thread := range threads {
			stat, statErr := thread.Schedstat()
			sum, err = sum+time.Duration(stat.RunningNanoseconds), errors.Join(err, statErr)
		}
		harness.Must(b, err)
	}
	return sum
}
