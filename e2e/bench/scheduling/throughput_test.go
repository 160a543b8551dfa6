package scheduling

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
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
	sizes   = flag.String("nodes", "1000,5000", "The sizes of cluster on which the pace is measured.")
	queued  = flag.Int("pods", 1000, "The pods that a scheduler is given in each turn.")
	runs    = flag.Int("runs", 5, "How often each turn is taken.")
	taken   = flag.String("turns", "stock,plain,quota,fixed,fleet", "The turns that are taken.")
	sampled = flag.Int("sample", 0, "percentageOfNodesToScore for both schedulers; 0 is the default of both.")
)

// thousandths is the plain extended resource by which the stock scheduler counts the same shares.
const thousandths corev1.ResourceName = "example.com/thousandths"

// BenchmarkThroughput takes turns on one half-full cluster, with pods of the same mixed shapes: the stock scheduler,
// and gpuslice's with nothing set, under a quota, and on a busy fleet without and with every feature of the queue.
// Each finds its pods queued, and is timed from its first bind to its last.
func BenchmarkThroughput(b *testing.B) {
	for size := range strings.SplitSeq(*sizes, ",") {
		b.Run("nodes="+size, func(b *testing.B) {
			count, err := strconv.Atoi(size)
			harness.Must(b, err)
			c := newHalfFullCluster(b, count)
			c.sample(*sampled)
			paces := map[string][]float64{}
			order := strings.Split(*taken, ",")
			for run := range *runs {
				for _, name := range order {
					paces[name] = append(paces[name], c.takeTurn(name, run))
				}
				// So a drift in the machine's speed favours none.
				slices.Reverse(order)
			}
			for _, pair := range [][2]string{{"plain", "stock"}, {"quota", "stock"}, {"fleet", "fixed"}, {"fleet", "quota"}, {"fleet", "plain"}} {
				var ratios []float64
				for run := range min(len(paces[pair[0]]), len(paces[pair[1]])) {
					ratios = append(ratios, paces[pair[0]][run]/paces[pair[1]][run])
				}
				reportRange(b, ratios, pair[0]+"-of-"+pair[1])
			}
			for name, pace := range paces {
				reportRange(b, pace, name+"-pods/s")
			}

			c.start(0)
			b.ReportMetric(c.placeOnTheOddNode().Seconds(), "s/only-fit")
			_, err = bookings.Audit(c.nodes, c.pods())
			harness.Must(b, err)
		})
	}
}

func reportRange(b *testing.B, figures []float64, unit string) {
	if len(figures) == 0 {
		return
	}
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
