package scheduling

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/e2e/internal/bookings"
	"github.com/gpuslice/gpuslice/e2e/internal/harness"
	"github.com/gpuslice/gpuslice/e2e/internal/sandbox"
)

// BenchmarkFootprint starts an extender on a large, busy cluster and plays the
// scheduler for pods of many shapes. It reports the process's peak memory, and
// the round trip of filter over the scheduler's sample and over every node.
func BenchmarkFootprint(b *testing.B) {
	const nodes, booked, sample, arrivals = 5000, 50_000, 500, 1000
	c := newCluster(b, equalNodes(nodes))
	c.create(booked, func(i int) *corev1.Pod { return boundPod(b, i, c.nodes[i%nodes], i/nodes%cardsPerNode) })

	start := time.Now()
	r := c.start(0)
	c.stop(r.KubeScheduler)
	b.ReportMetric(time.Since(start).Seconds(), "s/start")

	names := make([]string, nodes)
	for i, node := range c.nodes {
		names[i] = node.Name
	}
	extender := bookings.Extender(r.ExtenderURL)
	for pass, offered := range []int{sample, nodes} {
		var trips []time.Duration
		var binds errgroup.Group
		// The first pod is not timed: it has the extender take over.
		for i := range arrivals + 1 {
			pod, _ := mixedPod(booked + pass*(arrivals+1) + i)
			pod, err := c.Clientset.CoreV1().Pods(namespace).Create(b.Context(), pod, metav1.CreateOptions{})
			harness.Must(b, err)
			first := i * offered % nodes
			start := time.Now()
			chosen, err := extender.Filter(b.Context(), pod, names[first:first+offered])
			trips = append(trips, time.Since(start))
			if err != nil || len(chosen) != 1 {
				b.Fatalf("filter gave %v and %v, want one node", chosen, err)
			}
			binds.Go(func() error { return extender.Bind(b.Context(), pod, chosen[0]) })
		}
		harness.Must(b, binds.Wait())
		trips = slices.Sorted(slices.Values(trips[1:]))
		for _, percentile := range []int{50, 99} {
			b.ReportMetric(trips[arrivals*percentile/100].Seconds()*1000, fmt.Sprintf("ms/p%d-of-%d", percentile, offered))
		}
	}

	if cards := scrape(b, r)["gpuslice_extender_booked_compute_cards/NVIDIA A10"]; cards < booked/20 {
		b.Fatalf("the extender knows of only %v booked cards", cards)
	}
	pid, err := c.PID(r.Process)
	harness.Must(b, err)
	process, err := procfs.NewProc(pid)
	harness.Must(b, err)
	status, err := process.NewStatus()
	harness.Must(b, err)
	b.ReportMetric(float64(status.VmHWM)/share.MiB, "MiB/peak")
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

func boundPod(b *testing.B, i int, node sandbox.HollowNode, card int) *corev1.Pod {
	pod, s := mixedPod(i)
	grant := share.Grant{UUID: node.Cards[card].UUID, Use: s.On(cardMiB)}
	record, err := share.Allocation{Containers: []share.ContainerAllocation{{Name: "main", Cards: []share.Grant{grant}}}}.Encode()
	if err != nil {
		b.Error(err)
	}
	pod.Spec.NodeName, pod.Annotations[share.AllocationAnnotation] = node.Name, record
	return pod
}
