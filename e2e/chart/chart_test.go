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

func preset(name string) string { return "--values=" + chart + "/presets/" + name + ".yaml" }

func render(t *testing.T, args string) (string, error) {
	t.Helper()
	return renderChart(t, chart, args)
}

func mustRender(t *testing.T, args string) string {
	t.Helper()
	manifests, err := render(t, args)
	if err != nil {
		t.Fatal(err)
	}
	return manifests
}

func renderChart(t *testing.T, dir, args string) (string, error) {
	t.Helper()
	if testing.Short() {
		t.Skip("left out: this test installs helm")
	}
	bin, err := tools.Helm.Install(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	all := append([]string{"template", "gpuslice", dir, "--kube-version=1.34.3"}, strings.Fields(args)...)
	return tools.Output(exec.CommandContext(t.Context(), filepath.Join(bin, "helm"), all...))
}

func promtool(t *testing.T, verb, file string) {
	t.Helper()
	if _, err := exec.LookPath("promtool"); err != nil && os.Getenv("CI") == "" {
		t.Skip("left out: promtool is not on PATH")
	}
	if out, err := tools.Output(exec.CommandContext(t.Context(), "promtool", verb, "rules", file)); err != nil {
		t.Error(out, err)
	}
}

func TestValuesReachTheManifests(t *testing.T) {
	for args, want := range map[string][]string{
		"--kube-version=v1.35.2-gke.1100":                           {`"registry.k8s.io/kube-scheduler:v1.35.2"`},
		"--kube-version=v1.36.4-eks-a1b2c3":                         {`"registry.k8s.io/kube-scheduler:v1.36.4"`},
		"--set=scheduler.image.tag=v1.34.9":                         {`"registry.k8s.io/kube-scheduler:v1.34.9"`},
		"--set=image.registry=example.com/gpu,image.tag=x":          {"example.com/gpu/gpuslice-agent:x", "example.com/gpu/gpuslice-webhook:x", "example.com/gpu/gpuslice-extender:x"},
		preset("gpu-operator"):                                      {"--hand-over=Env", "--device-names=Qualified", `deviceNames: "Qualified"`, "/run/nvidia/driver", "nvidia.com/gpu.deploy.client"},
		"--kube-version=1.34":                                       {`"registry.k8s.io/kube-scheduler:v1.34.0"`},
		"--kube-version=v1.35":                                      {`"registry.k8s.io/kube-scheduler:v1.35.0"`},
		"--set=agent.updateStrategy.rollingUpdate.maxUnavailable=3": {"{maxSurge: 0, maxUnavailable: 3}"},
		customized:                              {"type: OnDelete", "hostNetwork: true", "{maxSurge: 0, maxUnavailable: 1}", "--metrics-bind-address=:9480", "containerPort: 9481", "runAsUser: 1000730000"},
		preset("gke"):                           {"--hand-over=CDI", "/home/kubernetes/bin/nvidia", "--port=10250"},
		preset("eks"):                           {`"--runtime-class="`, `runtimeClassName: ""`},
		preset("aks"):                           {`"--runtime-class="`, `"key":"sku"`},
		preset("openshift"):                     {"resources: [securitycontextconstraints], resourceNames: [privileged], verbs: [use]"},
		preset("talos"):                         {`"--cdi-dirs=/run/cdi"`},
		preset("bottlerocket"):                  {"--hand-over=CDI"},
		preset("host-toolkit"):                  {"--hand-over=CDI", "--cdi-kind=nvidia.com/gpu"},
		"--set=agent.gate=auto":                 {"--gate=auto"},
		"--set=agent.gate=off":                  {"--gate=off"},
		"--set=agent.gate=false":                {"--gate=off"},
		"--set=monitoring.serviceMonitors=true": {"kind: ServiceMonitor", "honorLabels: true"},
		"--set=autoscaling.enabled=true":        {"kind: PodTemplate", "--max-stand-ins=50", "--scale-up-backoff=5m"},
		"--set=monitoring.alerts=true":          {"kind: PrometheusRule", "{{ $labels.node }}"},
		"--set=monitoring.dashboard=true":       {`"grafana_dashboard":"1"`},
	} {
		t.Run(args, func(t *testing.T) {
			manifests := mustRender(t, args)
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
		"webhooks.replicas=3":                           "webhooks",
		"agent.intervall=2s":                            "intervall",
		"autoscaling.backoff=0s":                        "/autoscaling/backoff",
		"agent.gate=on":                                 "/agent/gate",
		"agent.interval=0s":                             "/agent/interval",
		"agent.resources.limit.cpu=1":                   "limit",
		"image.digests.agent=abc":                       "/image/digests/agent",
		"image.digests.agents=":                         "agents",
		"webhook.affinity.nodeAfinity.x=y":              "nodeAfinity",
		"agent.updateStrategy.rollingUpdate.maxSurge=1": "maxSurge",
		`commonLabels.app\.kubernetes\.io/name=mine`:    "/commonLabels/app.kubernetes.io",
		"handOver.mode=cdi":                             "/handOver/mode",
		"webhook.defaults.sidecar[0]=x":                 "sidecar",
	} {
		if _, err := render(t, "--set="+value); err == nil || !strings.Contains(strings.SplitN(err.Error(), "\n", 2)[1], name) {
			t.Errorf("%s gave %v, want a refusal that names %s", value, err, name)
		}
	}
}

func TestAlertsPassPromtool(t *testing.T) {
	promtool(t, "check", chart+"/monitoring/alerts.yaml")
}

func TestIdleCardsAlertAndChargebackIsByModel(t *testing.T) {
	promtool(t, "test", "testdata/alerts_test.yaml")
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
	promtool(t, "check", file)
}
