package scheduling

import (
	"bytes"
	"context"
	"flag"
	"fmt"
	"maps"
	"path"
	"slices"
	"testing"
	"time"

	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/e2e/internal/bookings"
	"github.com/gpuslice/gpuslice/e2e/internal/harness"
)

var (
	waiting = flag.Int("waiting", 5000, "The pods that wait past a quota.")
	quiet   = flag.Duration("quiet", 30*time.Second, "How long they are watched while nothing changes.")
)

// settleTime is far longer than the extender puts off any write.
const settleTime = 5 * time.Second

// BenchmarkPastQuota has many pods wait behind four that fill their quota. It reports what they cost while
// nothing changes, and the writes that follow when one of the four ends.
func BenchmarkPastQuota(b *testing.B) {
	const running = 4
	c := newCluster(b, equalNodes(10))
	c.limitTeam(1, 0)
	c.create(running+*waiting, func(i int) *corev1.Pod {
		return gated(labelled(bookings.Pod(team, fmt.Sprintf("pod-%05d", i), bookings.Part(1000/running)), "quota"))
	})
	binds, r := c.watchBinds("quota"), c.start(0)
	binds.await(running)
	harness.Eventually(b, "each waiting pod to be told why", func(context.Context) error {
		// A list of so many pods would slow the writes that it waits for.
		time.Sleep(time.Second)
		if told := len(filter(c.pods(), isQueued)); told != *waiting {
			return fmt.Errorf("%d are", told)
		}
		return nil
	})
	time.Sleep(settleTime)

	processes := []string{r.Process, r.KubeScheduler}
	writes, seconds := c.writes(), c.cpuSeconds(processes)
	time.Sleep(*quiet)
	for i, after := range c.cpuSeconds(processes) {
		b.ReportMetric(100*(after-seconds[i])/quiet.Seconds(), "%core/"+processes[i])
	}
	c.reportWrites(writes, "writes/quiet")

	writes = c.writes()
	harness.Must(b, c.Client.Delete(b.Context(), &filter(c.pods(), harness.Bound)[0], client.GracePeriodSeconds(0)))
	writes["DELETE pods"]++
	binds.await(running + 1)
	time.Sleep(settleTime)
	c.reportWrites(writes, "writes/pod-ended")

	wasTried := func(pod *corev1.Pod) bool {
		return !harness.Bound(pod) && harness.Condition(pod, corev1.PodScheduled).Reason != corev1.PodReasonSchedulingGated
	}
	b.ReportMetric(float64(len(filter(c.pods(), wasTried))), "waiting-pods-tried")
}

func isQueued(pod *corev1.Pod) bool {
	return harness.Condition(pod, share.ConditionQueued).Status == corev1.ConditionTrue
}

func filter(pods []corev1.Pod, keep func(*corev1.Pod) bool) []corev1.Pod {
	return slices.DeleteFunc(pods, func(pod corev1.Pod) bool { return !keep(&pod) })
}

// writes counts those that the API server has been sent, as in "PATCH pods/status". It leaves out the renewals of leases.
func (c *cluster) writes() map[string]float64 {
	text, err := c.Clientset.CoreV1().RESTClient().Get().AbsPath("/metrics").DoRaw(c.b.Context())
	harness.Must(c.b, err)
	parser := expfmt.NewTextParser(model.UTF8Validation)
	families, err := parser.TextToMetricFamilies(bytes.NewReader(text))
	harness.Must(c.b, err)
	samples, err := expfmt.ExtractSamples(&expfmt.DecodeOptions{}, families["apiserver_request_total"])
	harness.Must(c.b, err)
	counts := map[string]float64{}
	for _, sample := range samples {
		verb, resource := string(sample.Metric["verb"]), string(sample.Metric["resource"])
		if slices.Contains([]string{"POST", "PUT", "PATCH", "APPLY", "DELETE"}, verb) && resource != "leases" {
			counts[verb+" "+path.Join(resource, string(sample.Metric["subresource"]))] += float64(sample.Value)
		}
	}
	return counts
}

// writesSince returns those that some earlier counts lack.
func (c *cluster) writesSince(earlier map[string]float64) map[string]float64 {
	counts := c.writes()
	for kind := range counts {
		counts[kind] -= earlier[kind]
	}
	maps.DeleteFunc(counts, func(_ string, count float64) bool { return count == 0 })
	return counts
}

func (c *cluster) reportWrites(earlier map[string]float64, unit string) {
	var sum float64
	for kind, count := range c.writesSince(earlier) {
		c.b.Log(unit, kind, count)
		sum += count
	}
	c.b.ReportMetric(sum, unit)
}
