package install

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpuslice/gpuslice/e2e/internal/harness"
	"github.com/gpuslice/gpuslice/e2e/internal/sandbox"
)

func testInsight(t *testing.T) {
	namespace := harness.Namespace(t)
	greedy := harness.Pod(namespace, "greedy", "0.25", "--call", "unseen", "--memory", "4Gi")
	refused := harness.Pod(namespace, "refused", "0.25", "--memory", "4Gi")
	harness.Create(t, greedy, refused)
	harness.AwaitPod(t, refused, "failed", func(pod *corev1.Pod) bool { return pod.Status.Phase == corev1.PodFailed })
	harness.AwaitPod(t, greedy, "killed", wasKilled)
	// Each card keeps less than a half free, though together they have more.
	first, second := harness.Pod(namespace, "first", "0.6", "--cache", "7Gi", "--memory", "2Gi", "--busy", "30"), harness.Pod(namespace, "second", "0.7")
	harness.Create(t, first, second)
	harness.ExpectCards(t, placed(t, first), "main", harness.Grants(t, first, "main")[0].UUID)
	placed(t, second)
	harness.Create(t, harness.Pod(namespace, "half", "0.5"))

	says := func(command string, parts ...string) {
		t.Helper()
		harness.Eventually(t, "the answer to "+command, func(ctx context.Context) error {
			out, err := harness.Cluster.Exec(ctx, plugin, append(strings.Fields(command), "-n", namespace)...)
			return errors.Join(err, lacking(out, parts...))
		})
	}
	says("top", "██░░░░░····· 2048/8946/14910 MiB", "first main sandbox", "2048/8946 MiB")
	says("why greedy", "Failed", "gpuload", "4096 MiB", "3727 MiB", "Admission changed:")
	says("why refused", "Failed", "GPUMemoryRefused: Refused 4096 MiB", "the limit is 3727 MiB")
	says("why first", "Running on node sandbox", "memory Gate, compute Throttle", "uses 2048 MiB", "1 allocation(s) refused, 0 kill(s)")
	says("why half", "Pending", "the largest free share is 5964 MiB and 40% compute", "short by 1491 MiB and 10% compute")
	expectText(t, harness.Exec(t, plugin, "__complete", "why", "-n", namespace, ""), "first", "half")

	var top struct{ Shares []struct{ Pod string } }
	harness.Must(t, json.Unmarshal([]byte(harness.Exec(t, plugin, "top", "pods", "-A", "-o", "json")), &top))
	if len(top.Shares) != 2 {
		t.Errorf("top -A lists the shares %v, want those of first and second", top.Shares)
	}

	// A team's own members get what they may see, and are told what is missing.
	harness.Exec(t, "kubectl", "create", "rolebinding", "viewer", "-n", namespace, "--clusterrole=view", "--user=viewer")
	says("why greedy --as=viewer", "4096 MiB", "3727 MiB")

	expectQueriedMetricsExported(t)
}

var metricName = regexp.MustCompile(`\bgpuslice_[a-z_]+`)

// expectQueriedMetricsExported needs a running share, for the series of containers.
func expectQueriedMetricsExported(t *testing.T) {
	var queries string
	for _, file := range []string{"alerts.yaml", "dashboard.json"} {
		content, err := os.ReadFile(filepath.Join(harness.Cluster.Checkout, "charts", "gpuslice", "monitoring", file))
		harness.Must(t, err)
		queries += string(content)
	}
	harness.Eventually(t, "every queried metric to be exported", func(ctx context.Context) error {
		var pods corev1.PodList
		if err := harness.Cluster.Client.List(ctx, &pods, client.InNamespace(sandbox.Namespace)); err != nil {
			return err
		}
		var exported []byte
		for _, pod := range pods.Items {
			metrics, err := harness.Cluster.Clientset.CoreV1().Pods(pod.Namespace).ProxyGet("http", pod.Name, metricsPort(&pod), "metrics", nil).DoRaw(ctx)
			if err != nil {
				return err
			}
			exported = append(exported, metrics...)
		}
		for _, name := range metricName.FindAllString(queries, -1) {
			if !regexp.MustCompile(`(?m)^` + name + `[ {]`).Match(exported) {
				return fmt.Errorf("no program exports %s", name)
			}
		}
		return nil
	})
}

func metricsPort(pod *corev1.Pod) string {
	for _, container := range pod.Spec.Containers {
		for _, port := range container.Ports {
			if port.Name == "metrics" {
				return fmt.Sprint(port.ContainerPort)
			}
		}
	}
	return ""
}
