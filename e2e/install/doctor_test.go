package install

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"encoding/base64"
	"encoding/pem"
	"errors"
	"fmt"
	"math/big"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/e2e/internal/driver"
	"github.com/gpuslice/gpuslice/e2e/internal/harness"
	"github.com/gpuslice/gpuslice/e2e/internal/sandbox"
)

// unschedulable patches a Deployment so that its only pod fits on no node.
const unschedulable = `{"spec":{"replicas":1,"template":{"spec":{"nodeSelector":{"no":"where"}}},"strategy":{"type":"Recreate","rollingUpdate":null}}}`

// testDoctor piles fault on fault, then mends them all as doctor advises.
func testDoctor(t *testing.T) {
	expectHealthy(t)
	found := t.Run("faults", func(t *testing.T) {
		namespace := harness.Namespace(t)
		overlooked := harness.Pod(namespace, "overlooked", "")
		overlooked.Spec.SchedulerName = "gpuslice-sprad"
		harness.Create(t, overlooked)

		plantInCards(t)
		plantInScheduler(t, namespace)
		plantInNode(t)
		plantInWebhook(t, namespace)
		expectFinding(t, `fault pods: no scheduler has looked at pod `+namespace+`/overlooked, which names "gpuslice-sprad"`)
	})
	if !found {
		return
	}
	kubectl(t, "label node sandbox gpuslice.dev/enabled=true")
	harness.Must(t, harness.Cluster.Install(t.Context(), sandbox.Release{Dist: dist}))
	expectHealthy(t)
}

func plantInCards(t *testing.T) {
	gpus := harness.Driver(t)
	foreign := []string{"--memory", "2Gi", "--socket", driver.CardSocket(harness.Cluster.DriverRoot(), driver.T4(0).UUID)}
	harness.Must(t, harness.Cluster.StartProcess("foreign", "gpuload", foreign...))
	harness.Must(t, gpus.Lose(driver.T4(1).UUID))
	kubectl(t, `patch node sandbox --subresource=status --patch {"status":{"capacity":{"nvidia.com/gpu":"2"}}}`)
	expectFinding(t, "warning cards: processes without a share hold 2048 MiB of card 0", "fault cards: card 1 of node sandbox is unhealthy",
		"fault rival plugins: a device plugin hands out the cards of node sandbox too")
	kubectl(t, `patch node sandbox --subresource=status --patch {"status":{"capacity":{"nvidia.com/gpu":"0","nvidia.com/gpu.shared":"8"}}}`)
	expectFinding(t, "fault rival plugins: a device plugin hands out the cards of node sandbox too, as nvidia.com/gpu.shared")
	kubectl(t, `patch node sandbox --subresource=status --patch {"status":{"capacity":{"nvidia.com/gpu.shared":"0"}}}`)
	slice := sandbox.DRASlice(sandbox.NodeName)
	harness.Create(t, slice)
	expectFinding(t, "fault rival plugins: NVIDIA's DRA driver hands out the cards of node sandbox too", "offers no card (RivalDRADriver)")
	harness.Must(t, harness.Cluster.Client.Delete(t.Context(), slice))
	harness.Must(t, harness.Cluster.Stop(t.Context(), "foreign", syscall.SIGTERM))

	weak := driver.Default()
	weak.Cards[1].MIG = true
	weak.Cards[0].Unsupported = []string{"nvmlDeviceGetComputeRunningProcesses", "nvmlDeviceGetProcessUtilization"}
	harness.Must(t, gpus.Configure(weak))
	kubectl(t, "delete pods -n gpuslice-system -l app.kubernetes.io/component=agent")
	expectDiagnosis(t, "warning cards: card 1 of node sandbox is not offered",
		"warning levels: card 0 of node sandbox cannot hold a memory limit", "books compute without enforcing it")
	harness.Exec(t, "rm", sandbox.CDISpec)
	expectFinding(t, "fault hand-over: node sandbox offers no card", "no CDI spec")
	harness.Must(t, gpus.Configure(driver.Default()))
	harness.Must(t, harness.Cluster.GenerateCDISpec(t.Context()))
}

func plantInScheduler(t *testing.T, namespace string) {
	kubectl(t, "scale deployment -n gpuslice-system gpuslice-scheduler --replicas=0")
	expectFinding(t, "fault scheduler: it is scaled to zero")
	kubectl(t, "patch deployment -n gpuslice-system gpuslice-scheduler --patch "+unschedulable)
	expectFinding(t, "fault scheduler: no replica is ready")
	kubectl(t, "delete deployment -n gpuslice-system gpuslice-scheduler")
	expectFinding(t, "fault scheduler: its Deployment is missing")

	tooMuch, err := share.Allocation{Containers: []share.ContainerAllocation{{
		Name: "main", Cards: []share.Grant{{UUID: driver.T4(0).UUID, Use: share.Use{MemoryMiB: 20000}}},
	}}}.Encode()
	harness.Must(t, err)
	bindByHand(t, namespace, "stray", nil)
	bindByHand(t, namespace, "forged", map[string]string{share.AllocationAnnotation: tooMuch})
	expectFinding(t, "/stray was bound by something other than gpuslice's scheduler", "fault cards: card 0 of node sandbox is overbooked")
	bindByHand(t, namespace, "garbled", map[string]string{share.AllocationAnnotation: "{"})
	expectFinding(t, "fault records: the allocation of pod "+namespace+"/garbled cannot be read")
}

func bindByHand(t *testing.T, namespace, name string, annotations map[string]string) {
	pod := harness.Pod(namespace, name, "0.25")
	pod.Spec.Containers[0].Image = "localhost/absent" // It stays Pending, and so keeps its booking.
	harness.Create(t, pod)
	harness.Must(t, harness.Cluster.Clientset.CoreV1().Pods(namespace).Bind(t.Context(), &corev1.Binding{
		ObjectMeta: metav1.ObjectMeta{Name: name, Annotations: annotations},
		Target:     corev1.ObjectReference{Kind: "Node", Name: sandbox.NodeName},
	}, metav1.CreateOptions{}))
}

// plantInOperator gives the agent the arguments of the first release's preset for the GPU Operator.
func plantInOperator(t *testing.T) {
	defer installOperator(t, "{validator: {version: v26.7.0}}")()
	kubectl(t, "label node sandbox nvidia.com/gpu.deploy.operator-validator=true")
	kubectl(t, `patch daemonset -n gpuslice-system gpuslice-agent --type=json --patch `+
		`[{"op":"replace","path":"/spec/updateStrategy","value":{"type":"OnDelete"}},{"op":"add","path":"/spec/template/spec/containers/0/args/-","value":"--hand-over=Env"}]`)
	expectFinding(t, "fault GPU Operator: its runtime cannot resolve a bare UUID", "warning GPU Operator: its validator waits")
	kubectl(t, "label node sandbox nvidia.com/gpu.deploy.operator-validator-")
}

func plantInNode(t *testing.T) {
	harness.Must(t, harness.Cluster.AwaitReady(t.Context(), sandbox.Agent))
	plantInOperator(t)
	kubectl(t, "delete daemonset -n gpuslice-system gpuslice-agent --cascade=foreground")
	expectFinding(t, "fault agents: the DaemonSet is missing", "node sandbox has no ready agent", "offers no card (AgentStopped)")
	// An agent that crashes leaves its GPUNode Ready, and restores nothing.
	kubectl(t, `patch gpunode sandbox --subresource=status --type=json --patch [{"op":"replace","path":"/status/conditions/0/status","value":"True"}]`)
	kubectl(t, `patch node sandbox --subresource=status --patch {"status":{"capacity":{"gpuslice.dev/compute":"0"},"allocatable":{"gpuslice.dev/compute":"0"}}}`)
	expectFinding(t, "node sandbox does not advertise gpuslice.dev/compute")
	kubectl(t, "delete gpunode sandbox")
	expectFinding(t, "fault hand-over: node sandbox has published no cards")
	kubectl(t, "label node sandbox gpuslice.dev/enabled-")
	expectFinding(t, "fault agents: no node has opted in")
}

func plantInWebhook(t *testing.T, namespace string) {
	// Without the right to patch, the webhook cannot mend its caBundle.
	var role rbacv1.ClusterRole
	harness.Must(t, harness.Cluster.Client.Get(t.Context(), client.ObjectKey{Name: "gpuslice-webhook"}, &role))
	for i, rule := range role.Rules {
		if slices.Contains(rule.Resources, "validatingwebhookconfigurations") {
			role.Rules[i].Verbs = []string{"list", "watch"}
		}
	}
	harness.Must(t, harness.Cluster.Client.Update(t.Context(), &role))
	for _, tc := range []struct {
		caBundle string
		want     []string
	}{
		{authority(t, time.Hour), []string{"fault certificates: the API server does not trust the webhook", "expires on"}},
		{authority(t, -time.Hour), []string{"fault certificates: the caBundle of validating webhook", "expired on"}},
		{"", []string{"holds no certificate"}},
	} {
		kubectl(t, `patch validatingwebhookconfiguration 00-gpuslice --type=json --patch [{"op":"add","path":"/webhooks/0/clientConfig/caBundle","value":"`+tc.caBundle+`"}]`)
		expectFinding(t, tc.want...)
	}
	kubectl(t, `patch validatingwebhookconfiguration 00-gpuslice --type=json --patch [{"op":"add","path":"/webhooks/0/clientConfig/service/name","value":"absent"}]`)
	expectFinding(t, "fault webhook: the API server cannot call it")

	kubectl(t, "delete mutatingwebhookconfiguration,validatingwebhookconfiguration 00-gpuslice")
	expectFinding(t, "its MutatingWebhookConfiguration is missing", "its ValidatingWebhookConfiguration is missing", "a trial share pod passed admission unchanged")
	badSelector := &metav1.LabelSelector{MatchLabels: map[string]string{"no spaces": "here"}}
	harness.Create(t, harness.Pod(namespace, "missed", "0.25"),
		&v1alpha1.GPUPolicy{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: "bad"}, Spec: v1alpha1.GPUPolicySpec{Selector: badSelector}})
	expectFinding(t, "/missed asks for a share but missed the webhook", "fault policies: GPUPolicy "+namespace+"/bad is invalid")

	kubectl(t, "patch deployment -n gpuslice-system gpuslice-webhook --patch "+unschedulable)
	expectFinding(t, "fault webhook: no replica is ready")
	kubectl(t, "delete clusterrole gpuslice-webhook")
	kubectl(t, "delete deployment -n gpuslice-system gpuslice-webhook")
	expectFinding(t, "fault webhook: its Deployment is missing")
}

// authority returns a caBundle whose certificate ends after the given time, and has signed nothing.
func authority(t *testing.T, life time.Duration) string {
	public, private, err := ed25519.GenerateKey(nil)
	harness.Must(t, err)
	template := &x509.Certificate{SerialNumber: big.NewInt(1), NotAfter: time.Now().Add(life), IsCA: true, BasicConstraintsValid: true}
	der, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	harness.Must(t, err)
	return base64.StdEncoding.EncodeToString(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}))
}

func kubectl(t *testing.T, args string) string {
	t.Helper()
	return harness.Exec(t, "kubectl", strings.Fields(args)...)
}

// expectFinding waits for doctor to exit 1, saying all the parts and a fix.
func expectFinding(t *testing.T, parts ...string) {
	t.Helper()
	harness.Eventually(t, "doctor to find the fault", func(ctx context.Context) error {
		out, err := harness.Cluster.Exec(ctx, plugin, "doctor")
		if exit, ok := errors.AsType[*exec.ExitError](err); !ok || exit.ExitCode() != 1 {
			return errors.Join(fmt.Errorf("it did not exit 1, and said:\n%s", out), err)
		}
		return lacking(out, append(parts, "fix: ")...)
	})
}

// expectDiagnosis waits for doctor to say all the parts, whatever its exit code.
func expectDiagnosis(t *testing.T, parts ...string) {
	t.Helper()
	harness.Eventually(t, "doctor to warn", func(ctx context.Context) error {
		out, _ := harness.Cluster.Exec(ctx, plugin, "doctor")
		return lacking(out, parts...)
	})
}

func expectHealthy(t *testing.T) {
	t.Helper()
	harness.Eventually(t, "doctor to find nothing", func(ctx context.Context) error {
		out, err := harness.Cluster.Exec(ctx, plugin, "doctor")
		if err != nil || strings.Contains(out, "fix:") {
			return errors.Join(errors.New(out), err)
		}
		return nil
	})
}
