package scheduling

import (
	"flag"
	"fmt"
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

var queued = flag.Int("pods", 1500, "The pods that a scheduler is given in each turn.")

// quarters is the whole-number resource by which the stock scheduler counts quarter cards.
const quarters corev1.ResourceName = "example.com/quarters"

// BenchmarkThroughput has the stock scheduler and gpuslice's take turns on one
// cluster. Each finds its pods queued, and is timed from its first bind to its last.
func BenchmarkThroughput(b *testing.B) {
	for _, count := range []int{1000, 5000} {
		b.Run(fmt.Sprint("nodes=", count), func(b *testing.B) {
			nodes := equalNodes(count)
			for i := range nodes {
				nodes[i].Resources = corev1.ResourceList{quarters: *resource.NewQuantity(4*cardsPerNode, resource.DecimalSI)}
			}
			c := newCluster(b, nodes)

			stock, shipped := c.stockTurn("stock"), c.ourTurn("shipped", func() {
				b.ReportMetric(c.placeOnTheOddNode().Seconds(), "s/only-fit")
			})
			c.sample(5)
			sampling := c.ourTurn("sampling", func() {})
			// The stock scheduler runs first and last, so that a drift in the machine's speed favours nobody.
			stock = (stock + c.stockTurn("stock-again")) / 2

			_, err := bookings.Audit(c.nodes, c.pods())
			harness.Must(b, err)
			b.ReportMetric(rate(stock), "stock-pods/s")
			b.ReportMetric(rate(shipped), "gpuslice-pods/s")
			b.ReportMetric(rate(shipped)/rate(stock), "of-stock")
			b.ReportMetric(rate(sampling)/rate(stock), "of-stock-at-5%")
		})
	}
}

// sample sets percentageOfNodesToScore for the replicas that start from now on.
func (c *cluster) sample(percent int) {
	var config corev1.ConfigMap
	harness.Must(c.b, c.Client.Get(c.b.Context(), sandbox.Scheduler.Key(), &config))
	const key = "percentageOfNodesToScore: "
	config.Data["config.yaml"] = strings.Replace(config.Data["config.yaml"], key+"0", fmt.Sprint(key, percent), 1)
	harness.Must(c.b, c.Client.Update(c.b.Context(), &config))
}

func rate(took time.Duration) float64 { return float64(*queued-1) / took.Seconds() }

func span(times []time.Time) time.Duration { return times[len(times)-1].Sub(times[0]) }

func (c *cluster) stockTurn(run string) time.Duration {
	c.create(*queued, func(i int) *corev1.Pod {
		pod := labelled(bookings.Pod(namespace, fmt.Sprint(run, "-", i), share.Share{}), run)
		pod.Spec.SchedulerName = corev1.DefaultSchedulerName
		pod.Spec.Containers[0].Resources.Limits = corev1.ResourceList{quarters: resource.MustParse("1")}
		return pod
	})
	binds := c.watchBinds(run)
	// Its defaults, but for the chart's rate limits: at its own it would bind 50 pods a second.
	harness.Must(c.b, c.StartProcess("stock", "kube-scheduler",
		"--kubeconfig="+c.Kubeconfig(), "--leader-elect=false", "--secure-port=0", "--kube-api-qps=500", "--kube-api-burst=1000"))
	defer c.stop("stock")
	return span(binds.await(*queued))
}

// ourTurn calls afterwards while the replica still runs.
func (c *cluster) ourTurn(run string, afterwards func()) time.Duration {
	c.create(*queued, func(i int) *corev1.Pod {
		return labelled(bookings.Pod(namespace, fmt.Sprint(run, "-", i), bookings.Part(250)), run)
	})
	binds := c.watchBinds(run)
	r := c.start(0)
	took := span(binds.await(*queued))
	afterwards()
	c.stop(r.KubeScheduler, r.Process)
	return took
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
