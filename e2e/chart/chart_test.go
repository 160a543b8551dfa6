// Package chart renders the Helm chart, with no cluster.
package chart

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/gpuslice/gpuslice/e2e/internal/tools"
)

const chart = "../../charts/gpuslice"

func render(t *testing.T, args string) (string, error) {
	t.Helper()
	if testing.Short() {
		t.Skip("left out: this test installs helm")
	}
	bin, err := tools.Helm.Install(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	all := append([]string{"template", "gpuslice", chart, "--kube-version=1.34.3"}, strings.Fields(args)...)
	return tools.Output(exec.CommandContext(t.Context(), filepath.Join(bin, "helm"), all...))
}

func checkRules(t *testing.T, file string) {
	t.Helper()
	if _, err := exec.LookPath("promtool"); err != nil && os.Getenv("CI") == "" {
		t.Skip("left out: promtool is not on PATH")
	}
	if out, err := tools.Output(exec.CommandContext(t.Context(), "promtool", "check", "rules", file)); err != nil {
		t.Error(out, err)
	}
}

func TestValuesReachTheManifests(t *testing.T) {
	for args, want := range map[string][]string{
		"--kube-version=v1.35.2-gke.1100":                  {`"registry.k8s.io/kube-scheduler:v1.35.2"`},
		"--kube-version=v1.36.4-eks-a1b2c3":                {`"registry.k8s.io/kube-scheduler:v1.36.4"`},
		"--set=scheduler.image.tag=v1.34.9":                {`"registry.k8s.io/kube-scheduler:v1.34.9"`},
		"--set=image.registry=example.com/gpu,image.tag=x": {"example.com/gpu/gpuslice-agent:x", "example.com/gpu/gpuslice-webhook:x", "example.com/gpu/gpuslice-extender:x"},
		"--values=" + chart + "/presets/gpu-operator.yaml": {"--hand-over=Env", "/run/nvidia/driver", "nvidia.com/gpu.deploy.client"},
		"--values=" + chart + "/presets/host-toolkit.yaml": {"--hand-over=CDI", "--cdi-kind=nvidia.com/gpu"},
		"--set=monitoring.serviceMonitors=true":            {"kind: ServiceMonitor", "honorLabels: true"},
		"--set=monitoring.alerts=true":                     {"kind: PrometheusRule", "{{ $labels.node }}"},
		"--set=monitoring.dashboard=true":                  {`"grafana_dashboard":"1"`},
	} {
		t.Run(args, func(t *testing.T) {
			manifests, err := render(t, args)
			if err != nil {
				t.Fatal(err)
			}
			for _, text := range want {
				if !strings.Contains(manifests, text) {
					t.Errorf("the manifests lack %s", text)
				}
			}
		})
	}
}

func TestMistakenValuesAreRefusedByName(t *testing.T) {
	for value, name := range map[string]string{
		"webhooks.replicas=3":           "webhooks",
		"agent.intervall=2s":            "intervall",
		"agent.interval=0s":             "/agent/interval",
		"agent.resources.limit.cpu=1":   "limit",
		"handOver.mode=cdi":             "/handOver/mode",
		"webhook.defaults.sidecar[0]=x": "sidecar",
	} {
		if _, err := render(t, "--set="+value); err == nil || !strings.Contains(strings.SplitN(err.Error(), "\n", 2)[1], name) {
			t.Errorf("%s gave %v, want a refusal that names %s", value, err, name)
		}
	}
}

func TestAlertsPassPromtool(t *testing.T) {
	checkRules(t, chart+"/monitoring/alerts.yaml")
}

func TestDashboardQueriesParse(t *testing.T) {
	content, err := os.ReadFile(chart + "/monitoring/dashboard.json")
	if err != nil {
		t.Fatal(err)
	}
	var dashboard struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	if err := json.Unmarshal(content, &dashboard); err != nil || len(dashboard.Panels) == 0 {
		t.Fatalf("the dashboard has no panels: %v", err)
	}
	rules := []byte("groups:\n- name: dashboard\n  rules:\n")
	for i, panel := range dashboard.Panels {
		for j, target := range panel.Targets {
			rules = fmt.Appendf(rules, "  - {record: panel_%d_%d, expr: %q}\n", i, j, target.Expr)
		}
	}
	file := filepath.Join(t.TempDir(), "rules.yaml")
	if err := os.WriteFile(file, rules, 0o600); err != nil {
		t.Fatal(err)
	}
	checkRules(t, file)
}
