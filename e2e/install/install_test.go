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
			err = run(m)
		}
	}
	if err := errors.Join(err, os.RemoveAll(dist)); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

// run makes the API server as strict as GKE's about priority classes, and as OpenShift's about owners.
func run(m *testing.M) error {
	admission, err := filepath.Abs("testdata/admission.yaml")
	if err != nil {
		return err
	}
	strict := []string{"--admission-control-config-file=" + admission, "--enable-admission-plugins=OwnerReferencesPermissionEnforcement"}
	return harness.Run(m, sandbox.Options{Mode: sandbox.WithKubelet, APIServerArgs: strict}, sandbox.Release{Dist: dist})
}

// TestLifeOfAnInstallation is one test because each step changes the cluster for the next.
func TestLifeOfAnInstallation(t *testing.T) {
	for _, step := range []struct {
		name string
		run  func(*testing.T)
	}{
		{"the release is whole and names its version", testRelease},
		{"webhook and scheduler meet restricted pod security", testPodSecurity},
		{"the chart installs where critical pods need a quota", testCriticalPods},
		{"the API server accepts each preset", testPresets},
		{"top, why and the metrics show the main job", testInsight},
		{"doctor names each planted fault", testDoctor},
		{"uninstalling leaves nothing", testUninstall},
		{"doctor names a preset for a cluster without gpuslice", testPreflight},
		{"a webhook that never starts says how to get out", testWebhookNeverStarts},
		{"neither an upgrade from the last release nor kubectl apply disturbs anything", testUpgrade},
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
	expectVersion(t)
}

func expectVersion(t *testing.T) {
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
		pod.Spec.ServiceAccountName, pod.Spec.DeprecatedServiceAccount, pod.Spec.PriorityClassName = "", "", ""
		harness.Must(t, harness.Cluster.Client.Create(t.Context(), pod, client.DryRunAll))
	}
}

func testUninstall(t *testing.T) {
	namespace := harness.Namespace(t)
	harness.Exec(t, "kubectl", "patch", "gpunode", sandbox.NodeName, "--type=merge", "--patch", `{"spec":{"cordonedCards":["`+driver.T4(1).UUID+`"]}}`)
	small := harness.Pod(namespace, "small", "0.1", "--memory", "1Gi", "--busy", "100")
	large := harness.Pod(namespace, "large", "0.9", "--memory", "1Gi", "--busy", "100")
	harness.Create(t, small, large)
	harness.AwaitProcess(t, small, func(p driver.Process) bool { return p.Paused })

	expectText(t, kubectl(t, "get leases -n gpuslice-system"), "gpuslice-scheduler", "gpuslice-extender")
	helm(t, "uninstall", sandbox.ReleaseName, "--wait")
	harness.Eventually(t, "gpuslice's objects to go", func(ctx context.Context) error {
		const kinds = "pods,secrets,jobs,leases,resourcequotas,serviceaccounts,mutatingwebhookconfigurations,validatingwebhookconfigurations," +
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
	// A workload that still has the annotation now gets ordinary pods.
	annotated := harness.Pod(namespace, "annotated", "0.5", "--list")
	harness.Create(t, annotated)
	harness.ExpectCards(t, annotated, "main", "none")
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
