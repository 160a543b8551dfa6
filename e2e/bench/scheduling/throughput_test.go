package scheduling

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/e2e/internal/bookings"
	"github.com/gpuslice/gpuslice/e2e/internal/harness"
	"github.com/gpuslice/gpuslice/e2e/internal/sandbox"
)

var (
	queued  = flag.Int("pods", 1000, "The pods that a scheduler is given in each turn.")
	runs    = flag.Int("runs", 5, "The turns that each scheduler takes.")
	sampled = flag.Int("sample", 0, "percentageOfNodesToScore for both schedulers; 0 is the default of both.")
)

// thousandths is the plain extended resource by which the stock scheduler counts the same shares.
const thousandths corev1.ResourceName = "example.com/thousandths"

// BenchmarkThroughput has the stock scheduler and gpuslice's take turns on one half-full cluster, with pods of
// the same mixed shapes. Each finds its pods queued, and is timed from its first bind to its last.
func BenchmarkThroughput(b *testing.B) {
	for _, count := range []int{1000, 5000} {
		b.Run(fmt.Sprint("nodes=", count), func(b *testing.B) {
			c := newHalfFullCluster(b, count)
			c.sample(*sampled)
			var stocks, ours, ratios []float64
			for run := range *runs {
				// They go first in turn, so that a drift in the machine's speed favours neither.
				var stock, our float64
				if run%2 == 0 {
					stock, our = c.stockTurn(run), c.ourTurn(run)
				} else {
					our, stock = c.ourTurn(run), c.stockTurn(run)
				}
				stocks, ours, ratios = append(stocks, stock), append(ours, our), append(ratios, our/stock)
			}
			reportRange(b, stocks, "stock-pods/s")
			reportRange(b, ours, "gpuslice-pods/s")
			reportRange(b, ratios, "of-stock")

			c.start(0)
			b.ReportMetric(c.placeOnTheOddNode().Seconds(), "s/only-fit")
			_, err := bookings.Audit(c.nodes, c.pods())
			harness.Must(b, err)
		})
	}
}

func reportRange(b *testing.B, figures []float64, unit string) {
	slices.Sort(figures)
	last := len(figures) - 1
	b.ReportMetric(figures[0], unit+"-least")
	b.ReportMetric((figures[last/2]+figures[(last+1)/2])/2, unit+"-median")
	b.ReportMetric(figures[last], unit+"-most")
}

// newHalfFullCluster returns nodes that are from nearly empty to nearly full, for either scheduler.
// Each has a pod of up to seven whole cards, and a share of the next.
func newHalfFullCluster(b *testing.B, count int) *cluster {
	nodes := equalNodes(count)
	for i := range nodes {
		nodes[i].Resources = corev1.ResourceList{thousandths: *resource.NewQuantity(share.WholeCompute*cardsPerNode, resource.DecimalSI)}
	}
	var running []*corev1.Pod
	random := rand.New(rand.NewPCG(1, 0))
	for _, node := range nodes {
		run := func(s share.Share, firstCard int) {
			pod := bookings.Pod(namespace, fmt.Sprint("running-", len(running)), s)
			pod.Spec.Containers[0].Resources.Requests[corev1.ResourceCPU] = *resource.NewQuantity(int64(s.Cards)*(1+random.Int64N(8)), resource.DecimalSI)
			running = append(running, bind(b, countInThousandths(pod, s), s, node, firstCard))
		}
		whole := bookings.Part(share.WholeCompute)
		if whole.Cards = random.IntN(cardsPerNode); whole.Cards > 0 {
			run(whole, 0)
		}
		run(bookings.Part(50*(1+random.Int64N(19))), whole.Cards)
	}
	c := newCluster(b, nodes)
	c.create(len(running), func(i int) *corev1.Pod { return running[i] })
	return c
}

func countInThousandths(pod *corev1.Pod, s share.Share) *corev1.Pod {
	amount := *resource.NewQuantity(int64(s.Cards)*s.On(cardMiB).ComputeMilli, resource.DecimalSI)
	resources := &pod.Spec.Containers[0].Resources
	resources.Requests[thousandths], resources.Limits[thousandths] = amount, amount
	return pod
}

// sample sets percentageOfNodesToScore for the replicas that start from now on.
func (c *cluster) sample(percent int) {
	var config corev1.ConfigMap
	harness.Must(c.b, c.Client.Get(c.b.Context(), sandbox.Scheduler.Key(), &config))
	const key = "percentageOfNodesToScore: "
	config.Data["config.yaml"] = strings.Replace(config.Data["config.yaml"], key+"0", fmt.Sprint(key, percent), 1)
	harness.Must(c.b, c.Client.Update(c.b.Context(), &config))
}

// stockConfiguration is the scheduler's default, but for the sample and the chart's rate limits: at its own it would bind 50 pods a second.
const stockConfiguration = `apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
clientConnection: {kubeconfig: %q, qps: 500, burst: 1000}
leaderElection: {leaderElect: false}
percentageOfNodesToScore: %d
`

func (c *cluster) stockTurn(run int) (podsPerSecond float64) {
	binds := c.queue("stock", run, func(pod *corev1.Pod, s share.Share) {
		pod.Spec.SchedulerName, pod.Annotations = corev1.DefaultSchedulerName, nil
		for name := range s.Resources() {
			delete(pod.Spec.Containers[0].Resources.Requests, name)
			delete(pod.Spec.Containers[0].Resources.Limits, name)
		}
		countInThousandths(pod, s)
	})
	config := filepath.Join(c.Dir, "stock.yaml")
	harness.Must(c.b, os.WriteFile(config, fmt.Appendf(nil, stockConfiguration, c.Kubeconfig(), *sampled), 0o600))
	harness.Must(c.b, c.StartProcess("stock", "kube-scheduler", "--config="+config, "--secure-port=0"))
	defer c.stop("stock")
	return c.pace(binds, "stock")
}

func (c *cluster) ourTurn(run int) (podsPerSecond float64) {
	binds := c.queue("gpuslice", run, func(*corev1.Pod, share.Share) {})
	r := c.start(0)
	defer c.stop(r.KubeScheduler, r.Process)
	return c.pace(binds, r.KubeScheduler, r.Process)
}

// queue creates a turn's pods, whose shapes depend on the run alone.
func (c *cluster) queue(scheduler string, run int, adapt func(*corev1.Pod, share.Share)) *binds {
	turn := fmt.Sprint(scheduler, "-", run)
	c.create(*queued, func(i int) *corev1.Pod {
		pod, s := mixedPod(run**queued + i)
		pod.Name = fmt.Sprint(turn, "-", i)
		adapt(pod, s)
		return labelled(pod, turn)
	})
	return c.watchBinds(turn)
}

// pace waits for a turn's binds and returns their rate. It logs the CPU time that each process took for a pod.
func (c *cluster) pace(binds *binds, processes ...string) (podsPerSecond float64) {
	processes = append(processes, "kube-apiserver", "etcd")
	already := len(binds.await(1))
	before := c.cpuSeconds(processes)
	times := binds.await(*queued)
	podsPerSecond = float64(*queued-1) / times[*queued-1].Sub(times[0]).Seconds()
	line := fmt.Sprintf("%.0f pods/s; CPU for a pod:", podsPerSecond)
	for i, after := range c.cpuSeconds(processes) {
		line += fmt.Sprintf(" %s %.2f ms", processes[i], 1000*(after-before[i])/float64(*queued-already))
	}
	c.b.Log(line)
	return podsPerSecond
}

func (c *cluster) cpuSeconds(processes []string) (seconds []float64) {
	for _, name := range processes {
		stat, err := c.process(name).Stat()
		harness.Must(c.b, err)
		seconds = append(seconds, stat.CPUTime())
	}
	return seconds
}

// placeOnTheOddNode adds a node with one large card. It returns the longest that it takes
// to bind one of three pods for which every node has the totals, and only that one the card.
func (c *cluster) placeOnTheOddNode() (longest time.Duration) {
	odd := sandbox.HollowNode{Name: "odd", Cards: sandbox.Cards("odd", 1, "NVIDIA H100", 4*cardMiB)}
	harness.Must(c.b, c.AddNodes(c.b.Context(), odd))
	c.nodes = append(c.nodes, odd)
	binds := c.watchBinds("odd")
	for i := range 3 {
		start := time.Now()
		c.create(1, func(int) *corev1.Pod {
			return labelled(bookings.Pod(namespace, fmt.Sprint("odd-", i), bookings.Memory(cardMiB+1)), "odd")
		})
		longest = max(longest, binds.await(i + 1)[i].Sub(start))
	}
	return longest
}

// BenchmarkFailover times the gap between the end of the leading replica and the standby's first bind.
func BenchmarkFailover(b *testing.B) {
	c := newCluster(b, equalNodes(100))
	binds := c.watchBinds("failover")
	sent := 0
	bindOne := func() time.Time {
		c.create(1, func(int) *corev1.Pod {
			return labelled(bookings.Pod(namespace, fmt.Sprint("pod-", sent), bookings.Part(250)), "failover")
		})
		sent++
		return binds.await(sent)[sent-1]
	}
	leader := c.start(0)
	bindOne()
	for n, ending := range []struct {
		signal syscall.Signal
		unit   string
	}{{syscall.SIGTERM, "s/shutdown"}, {syscall.SIGKILL, "s/crash"}} {
		standby := c.start(n + 1)
		start := time.Now()
		for _, process := range []string{leader.KubeScheduler, leader.Process} {
			harness.Must(b, c.Stop(b.Context(), process, ending.signal))
		}
		b.ReportMetric(bindOne().Sub(start).Seconds(), ending.unit)
		leader = standby
	}
}
