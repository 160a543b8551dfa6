package admission

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/e2e/internal/harness"
)

// BenchmarkPodCreate times real creates, one at a time, with 100 policies in the
// namespace. The cases take turns, so that they meet the same noise. The API
// server calls no webhook for kube-system.
func BenchmarkPodCreate(b *testing.B) {
	namespace, c := harness.Namespace(b), harness.Cluster.Client
	const spec = "share: {default: {gpu: 25%}, max: {compute: 50}}, placement: {tolerations: [{key: sku}]}, sidecars: [{name: log-*, requests: {cpu: 50m}}]"
	for i := range 99 {
		harness.Create(b, newPolicy(namespace, fmt.Sprint("p", i), spec))
	}
	applyPolicy(b, namespace, "last", spec)
	harness.Eventually(b, "the policies' status to settle", func(ctx context.Context) error {
		var policies v1alpha1.GPUPolicyList
		err := c.List(ctx, &policies, client.InNamespace(namespace))
		if i := slices.IndexFunc(policies.Items, func(p v1alpha1.GPUPolicy) bool { return p.Status.OverlapCount != 99 }); i >= 0 {
			return fmt.Errorf("%s is behind", policies.Items[i].Name)
		}
		return err
	})
	awaitExcludedNamespace(b)

	cases := map[string]*corev1.Pod{
		"without": limitedPod(metav1.NamespaceSystem, "", "nvidia.com/gpu: 1"),
		"no-gpu":  harness.Pod(namespace, "", ""),
		"share":   limitedPod(namespace, "", "nvidia.com/gpu: 1"),
	}
	times := map[string][]time.Duration{}
	for b.Loop() {
		for name, template := range cases {
			pod := template.DeepCopy()
			// The gate keeps the scheduler's work out of the figures.
			pod.GenerateName, pod.Spec.SchedulingGates = "timed-", []corev1.PodSchedulingGate{{Name: "example.com/hold"}}
			start := time.Now()
			harness.Create(b, pod)
			times[name] = append(times[name], time.Since(start))
			harness.Must(b, harness.DeletePod(b.Context(), pod))
		}
	}
	for name, list := range times {
		slices.Sort(list)
		b.ReportMetric(list[len(list)/2].Seconds()*1000, name+"-p50-ms")
		b.ReportMetric(list[len(list)*99/100].Seconds()*1000, name+"-p99-ms")
	}
}
