package agent

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/e2e/internal/harness"
	"github.com/gpuslice/gpuslice/e2e/internal/sandbox"
)

const steadyFor = 10 * time.Minute

// auditDir holds the API server's audit log, which has one line for each attempt of the agent to write.
var auditDir string

// auditArgs returns the API server's arguments for that log.
func auditArgs() (args []string, err error) {
	if auditDir, err = os.MkdirTemp("", "gpuslice-audit-"); err != nil {
		return nil, err
	}
	policy := fmt.Appendf(nil, `{apiVersion: audit.k8s.io/v1, kind: Policy, omitStages: [RequestReceived], rules: [
  {level: Metadata, users: ["system:serviceaccount:%s:%s"], verbs: [create, update, patch, delete, deletecollection]}]}`,
		sandbox.Namespace, sandbox.Agent.Key().Name)
	file := filepath.Join(auditDir, "policy.yaml")
	return []string{"--audit-policy-file=" + file, "--audit-log-path=" + filepath.Join(auditDir, "log")},
		os.WriteFile(file, append([]byte("---\n"), policy...), 0o600)
}

// writes returns the agent's writes so far: the number to its Lease, and the time and object of each other.
func writes(b *testing.B) (heartbeats int, others []string) {
	log, err := os.ReadFile(filepath.Join(auditDir, "log"))
	harness.Must(b, err)
	for line := range bytes.Lines(log[:bytes.LastIndexByte(log, '\n')+1]) {
		var event struct {
			StageTimestamp string
			ObjectRef      struct{ Resource, Name string }
		}
		harness.Must(b, json.Unmarshal(line, &event))
		if ref := event.ObjectRef; ref.Resource == "leases" {
			heartbeats++
		} else {
			others = append(others, event.StageTimestamp+" "+ref.Resource+"/"+ref.Name)
		}
	}
	return heartbeats, others
}

// BenchmarkSteady is what the agent writes and costs in ten minutes beside 64 containers
// that each hold their memory and use a tenth of a card, once each has its record of use.
func BenchmarkSteady(b *testing.B) {
	namespace := harness.Namespace(b)
	var pods []*corev1.Pod
	for i := range cards * podsPerCard {
		pods = append(pods, busy(namespace, fmt.Sprint("steady-", i), i%cards, "12%", "10"))
	}
	start(b, pods...)
	for _, pod := range pods {
		harness.AwaitPod(b, pod, "recorded as busy", func(p *corev1.Pod) bool {
			usage, err := share.UsageOf(p.Status.Conditions)
			return err == nil && usage != nil && usage.Containers[0].Cards[0].PeakMemoryMiB > 0
		})
	}
	b.Run("ten minutes", func(b *testing.B) {
		heartbeatsBefore, othersBefore := writes(b)
		reportCost(b, steadyFor)
		heartbeats, others := writes(b)
		b.ReportMetric(float64(len(othersBefore)), "writes-before")
		b.ReportMetric(float64(heartbeats-heartbeatsBefore), "heartbeats")
		b.ReportMetric(float64(len(others)-len(othersBefore)), "other-writes")
		for _, write := range others[len(othersBefore):] {
			b.Log(write)
		}
	})
}
