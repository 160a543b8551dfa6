package scheduling

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/e2e/internal/bookings"
	"github.com/gpuslice/gpuslice/e2e/internal/harness"
	"github.com/gpuslice/gpuslice/e2e/internal/sandbox"
)

// arrivals is the number of pods that are timed in each pass.
const arrivals = 1000

// BenchmarkFootprint starts an extender on a large, busy cluster and plays the
// scheduler for pods of many shapes. It reports the process's peak memory, and
// the round trip of filter over the scheduler's sample and over every node.
func BenchmarkFootprint(b *testing.B) {
	const nodes, booked, sample = 5000, 50_000, 500
	c := newCluster(b, equalNodes(nodes))
	c.create(booked, func(i int) *corev1.Pod {
		pod, s := mixedPod(i)
		return bind(b, pod, s, c.nodes[i%nodes], i/nodes%cardsPerNode)
	})

	start := time.Now()
	r := c.start(0)
	c.stop(r.KubeScheduler)
	b.ReportMetric(time.Since(start).Seconds(), "s/start")

	made := booked
	newPod := func() *corev1.Pod {
		pod, _ := mixedPod(made)
		made++
		pod, err := c.Clientset.CoreV1().Pods(namespace).Create(b.Context(), pod, metav1.CreateOptions{})
		harness.Must(b, err)
		return pod
	}
	extender := bookings.Extender(r.ExtenderURL)
	for _, offered := range []int{sample, nodes} {
		// The control plane creates and binds pods on the same cores meanwhile.
		var binds errgroup.Group
		c.timeFilter(extender, offered, "busy", func(int) *corev1.Pod { return newPod() }, func(pod *corev1.Pod, node string) {
			binds.Go(func() error { return extender.Bind(b.Context(), pod, node) })
		})
		harness.Must(b, binds.Wait())

		// It is left idle, as if it had machines of its own. Each answer still holds a place.
		queue := make([]*corev1.Pod, arrivals+1)
		for i := range queue {
			queue[i] = newPod()
		}
		c.timeFilter(extender, offered, "quiet", func(i int) *corev1.Pod { return queue[i] }, func(*corev1.Pod, string) {})
	}

	if cards := scrape(b, r)["gpuslice_extender_booked_compute_cards/NVIDIA A10"]; cards < booked/20 {
		b.Fatalf("the extender knows of only %v booked cards", cards)
	}
	status, err := c.process(r.Process).NewStatus()
	harness.Must(b, err)
	b.ReportMetric(float64(status.VmHWM)/share.MiB, "MiB/peak")
}

// timeFilter reports the round trip of filter, for pods that are each offered that many of the nodes.
func (c *cluster) timeFilter(extender bookings.Extender, offered int, label string, next func(i int) *corev1.Pod, chose func(*corev1.Pod, string)) {
	names := make([]string, len(c.nodes))
	for i, node := range c.nodes {
		names[i] = node.Name
	}
	var trips []time.Duration
	for i := range arrivals + 1 {
		pod, first := next(i), i*offered%len(names)
		start := time.Now()
		chosen, err := extender.Filter(c.b.Context(), pod, names[first:first+offered])
		trips = append(trips, time.Since(start))
		if err != nil || len(chosen) != 1 {
			c.b.Fatalf("filter gave %v and %v, want one node", chosen, err)
		}
		chose(pod, chosen[0])
	}
	// The first pod is not timed: it may have the extender take over.
	trips = slices.Sorted(slices.Values(trips[1:]))
	for _, percentile := range []int{50, 99} {
		c.b.ReportMetric(trips[arrivals*percentile/100].Seconds()*1000, fmt.Sprintf("ms/%s-p%d-of-%d", label, percentile, offered))
	}
}

// mixedPod returns one of 50 shapes of pod, of at most half a card, labelled as a Deployment's would be.
func mixedPod(i int) (*corev1.Pod, share.Share) {
	random := rand.New(rand.NewPCG(1, uint64(i)))
	s := bookings.Part(50 * (1 + random.Int64N(10)))
	pod := bookings.Pod(namespace, fmt.Sprintf("inference-server-7d9c8b6f5-%05d", i), s)
	pod.Labels = map[string]string{"app": fmt.Sprint("model-", i%500), "team": fmt.Sprint("team-", i%20), "pod-template-hash": fmt.Sprint(i % 500)}
	cores := 1 + random.Int64N(5)
	requests := pod.Spec.Containers[0].Resources.Requests
	requests[corev1.ResourceCPU] = *resource.NewQuantity(cores, resource.DecimalSI)
	requests[corev1.ResourceMemory] = *resource.NewQuantity(cores<<32, resource.BinarySI)
	return pod, s
}

// bind gives a pod its node, and its share of the cards from firstCard on.
func bind(b *testing.B, pod *corev1.Pod, s share.Share, node sandbox.HollowNode, firstCard int) *corev1.Pod {
	container := share.ContainerAllocation{Name: "main"}
	for _, card := range node.Cards[firstCard : firstCard+s.Cards] {
		container.Add(s, card.UUID, cardMiB)
	}
	record, err := share.Allocation{Containers: []share.ContainerAllocation{container}}.Encode()
	if err != nil {
		b.Error(err)
	}
	pod.Spec.NodeName, pod.Annotations[share.AllocationAnnotation] = node.Name, record
	return pod
}
