// Package install uses a release as a platform engineer would: it installs the
// chart and the images from a folder outside the checkout, looks into the
// cluster with the kubectl plugin, upgrades, and uninstalls.
package install

import (
	"context"
	"debug/elf"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/e2e/internal/driver"
	"github.com/gpuslice/gpuslice/e2e/internal/harness"
	"github.com/gpuslice/gpuslice/e2e/internal/sandbox"
	"github.com/gpuslice/gpuslice/e2e/internal/tools"
)

const version = "v9.8.7"

// dist is the release's folder, and plugin its kubectl plugin.
var dist, plugin string

func TestMain(m *testing.M) {
	flag.Parse()
	if harness.LeftOut(sandbox.WithKubelet) {
		return
	}
	var err error
	if dist, err = os.MkdirTemp("", "gpuslice-dist-"); err == nil {
		plugin = filepath.Join(dist, "kubectl-gpuslice_"+version+"_linux_"+runtime.GOARCH)
		if _, err = tools.Output(exec.Command("go", "run", "../hack/dist", "-dir="+dist, "-version="+version)); err == nil {
			err = harness.Run(m, sandbox.Options{Mode: sandbox.WithKubelet}, sandbox.Release{Dist: dist})
		}
	}
	if err := errors.Join(err, os.RemoveAll(dist)); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

// TestLifeOfAnInstallation is one test because each step changes the cluster for the next.
func TestLifeOfAnInstallation(t *testing.T) {
	for _, step := range []struct {
		name string
		run  func(*testing.T)
	}{
		{"the release is whole and names its version", testRelease},
		{"webhook and scheduler meet restricted pod security", testPodSecurity},
		{"top, why and the metrics show the main job", testInsight},
		{"doctor names each planted fault", testDoctor},
		{"an upgrade disturbs no pod", testUpgrade},
		{"uninstalling leaves nothing", testUninstall},
	} {
		if !t.Run(step.name, step.run) {
			return
		}
	}
}

func testRelease(t *testing.T) {
	harness.Exec(t, "sh", "-c", `cd "$0" && sha256sum --check SHA256SUMS`, dist)
	harness.Exec(t, "kubectl", "apply", "--dry-run=server", "--filename", filepath.Join(dist, "gpuslice.yaml"))
	expectText(t, harness.Exec(t, plugin, "--version"), version)
	binary, err := elf.Open(plugin)
	harness.Must(t, err)
	defer binary.Close()
	if libraries, _ := binary.ImportedLibraries(); len(libraries) > 0 {
		t.Errorf("the plugin needs %v, which another machine may lack", libraries)
	}
	for container, workload := range map[string]string{
		"webhook": "deployment/gpuslice-webhook", "extender": "deployment/gpuslice-scheduler", "agent": "daemonset/gpuslice-agent",
	} {
		expectText(t, harness.Exec(t, "kubectl", "exec", "-n", sandbox.Namespace, workload, "-c", container, "--", "gpuslice-"+container, "--version"), version)
	}
}

func testPodSecurity(t *testing.T) {
	namespace := harness.Namespace(t)
	harness.Exec(t, "kubectl", "label", "namespace", namespace, "pod-security.kubernetes.io/enforce=restricted")
	harness.Eventually(t, "pod security to apply", func(ctx context.Context) error {
		if harness.Cluster.Client.Create(ctx, harness.Pod(namespace, "lax", ""), client.DryRunAll) == nil {
			return errors.New("an unrestricted pod passes")
		}
		return nil
	})
	for _, component := range []sandbox.Component{sandbox.Webhook, sandbox.Scheduler} {
		var deployment appsv1.Deployment
		harness.Must(t, harness.Cluster.Client.Get(t.Context(), component.Key(), &deployment))
		pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: string(component)}, Spec: deployment.Spec.Template.Spec}
		pod.Spec.ServiceAccountName, pod.Spec.DeprecatedServiceAccount = "", ""
		harness.Must(t, harness.Cluster.Client.Create(t.Context(), pod, client.DryRunAll))
	}
}

func testUpgrade(t *testing.T) {
	namespace := harness.Namespace(t)
	steady := harness.Pod(namespace, "steady", "0.5", "--memory", "7Gi", "--busy", "50")
	harness.Create(t, steady)
	harness.ExpectCards(t, placed(t, steady), "main", harness.Grants(t, steady, "main")[0].UUID)
	before := ownPods(t)

	// Every program takes the log level as an argument, so every pod is replaced.
	harness.Must(t, harness.Cluster.Install(t.Context(), sandbox.Release{Dist: dist, Set: []string{"logLevel=debug"}}))
	harness.Eventually(t, "the old pods to go", func(context.Context) error {
		for name := range ownPods(t) {
			if before[name] {
				return fmt.Errorf("%s is still there", name)
			}
		}
		return nil
	})

	// The new scheduler must know the old booking, and the new agent must hold limits.
	greedy := harness.Pod(namespace, "greedy", "0.75", "--call", "unseen", "--memory", "12Gi")
	harness.Create(t, greedy)
	harness.AwaitPod(t, greedy, "killed", wasKilled)
	if harness.Grants(t, greedy, "main")[0].UUID == harness.Grants(t, steady, "main")[0].UUID {
		t.Error("after the upgrade, a card was overbooked")
	}
	if process := harness.AwaitProcess(t, steady, func(driver.Process) bool { return true }); !process.Ended.IsZero() {
		t.Error("the upgrade ended a running pod's process")
	}
}

func ownPods(t *testing.T) map[string]bool {
	var pods corev1.PodList
	harness.Must(t, harness.Cluster.Client.List(t.Context(), &pods, client.InNamespace(sandbox.Namespace)))
	names := map[string]bool{}
	for _, pod := range pods.Items {
		names[pod.Name] = true
	}
	return names
}

func testUninstall(t *testing.T) {
	namespace := harness.Namespace(t)
	harness.Exec(t, "kubectl", "patch", "gpunode", sandbox.NodeName, "--type=merge", "--patch", `{"spec":{"cordonedCards":["`+driver.T4(1).UUID+`"]}}`)
	small := harness.Pod(namespace, "small", "0.1", "--memory", "1Gi", "--busy", "100")
	large := harness.Pod(namespace, "large", "0.9", "--memory", "1Gi", "--busy", "100")
	harness.Create(t, small, large)
	harness.AwaitProcess(t, small, func(p driver.Process) bool { return p.Paused })

	harness.Exec(t, "helm", "uninstall", sandbox.ReleaseName, "--namespace", sandbox.Namespace, "--wait")
	harness.Eventually(t, "gpuslice's objects to go", func(ctx context.Context) error {
		const kinds = "pods,secrets,jobs,mutatingwebhookconfigurations,validatingwebhookconfigurations," +
			"validatingadmissionpolicies,validatingadmissionpolicybindings,clusterroles,clusterrolebindings,gpunodes"
		out, err := harness.Cluster.Exec(ctx, "kubectl", "get", kinds, "--namespace", sandbox.Namespace, "--output=name")
		for line := range strings.Lines(out) {
			if strings.Contains(line, "gpuslice") {
				return fmt.Errorf("%s is left", strings.TrimSpace(line))
			}
		}
		return err
	})

	var node corev1.Node
	harness.Must(t, harness.Cluster.Client.Get(t.Context(), client.ObjectKey{Name: sandbox.NodeName}, &node))
	for _, name := range share.ResourceNames() {
		if amount, left := node.Status.Capacity[name]; left {
			t.Errorf("the node still has %s of %s", amount.String(), name)
		}
	}
	// With no agent left, a process that is frozen now would stay so.
	if process := harness.AwaitProcess(t, small, func(p driver.Process) bool { return !p.Paused }); !process.Ended.IsZero() {
		t.Error("uninstalling ended a running pod's process")
	}

	harness.Exec(t, "kubectl", "delete", "crd", "gpunodes.gpuslice.dev")
	expectFinding(t, "fault api: the cluster has no GPUNode API")
}

func placed(t *testing.T, pod *corev1.Pod) *corev1.Pod {
	t.Helper()
	harness.AwaitPod(t, pod, "placed", harness.Bound)
	return pod
}

func wasKilled(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodFailed && harness.Condition(pod, share.ConditionMemoryExceeded).Status == corev1.ConditionTrue
}

// lacking returns an error for the first part that is not in the text, taking all runs of spaces as one.
func lacking(text string, parts ...string) error {
	for _, part := range parts {
		if !strings.Contains(strings.Join(strings.Fields(text), " "), part) {
			return fmt.Errorf("%q is not in:\n%s", part, text)
		}
	}
	return nil
}

func expectText(t *testing.T, text string, parts ...string) {
	t.Helper()
	if err := lacking(text, parts...); err != nil {
		t.Error(err)
	}
}
