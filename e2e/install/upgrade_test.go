package install

import (
	"errors"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/e2e/internal/driver"
	"github.com/gpuslice/gpuslice/e2e/internal/harness"
	"github.com/gpuslice/gpuslice/e2e/internal/released"
	"github.com/gpuslice/gpuslice/e2e/internal/sandbox"
	"github.com/gpuslice/gpuslice/e2e/internal/tools"
)

// installLastRelease builds the release's chart and images with its own builder.
func installLastRelease(t *testing.T) {
	source := t.TempDir()
	released.Extract(t, source)
	build := exec.CommandContext(t.Context(), "go", "run", "./e2e/dist", "-platforms=")
	build.Dir = source
	_, err := tools.Output(build)
	harness.Must(t, err)
	// That chart has no quota for critical pods.
	kubectl(t, "create quota by-hand -n gpuslice-system --hard=pods=100 --scopes=PriorityClass")
	harness.Must(t, harness.Cluster.Install(t.Context(), sandbox.Release{Dist: filepath.Join(source, "dist")}))
}

// stored is all that an upgrade must leave as it is.
type stored struct {
	GPUNode     types.UID
	Cordons     v1alpha1.GPUNodeSpec
	Compute     string
	Policy      v1alpha1.GPUPolicySpec
	Annotations map[string]map[string]string
	Containers  map[string]corev1.ContainerState
}

func readStored(t *testing.T, namespace string) stored {
	var (
		node    corev1.Node
		gpuNode v1alpha1.GPUNode
		policy  v1alpha1.GPUPolicy
		pods    corev1.PodList
	)
	c, ctx, key := harness.Cluster.Client, t.Context(), client.ObjectKey{Name: sandbox.NodeName}
	harness.Must(t, errors.Join(c.Get(ctx, key, &node), c.Get(ctx, key, &gpuNode),
		c.Get(ctx, client.ObjectKey{Namespace: namespace, Name: "team"}, &policy), c.List(ctx, &pods, client.InNamespace(namespace))))
	s := stored{
		GPUNode: gpuNode.UID, Cordons: gpuNode.Spec, Compute: node.Status.Allocatable.Name(share.ResourceCompute, "").String(), Policy: policy.Spec,
		Annotations: map[string]map[string]string{}, Containers: map[string]corev1.ContainerState{},
	}
	for _, pod := range pods.Items {
		if harness.Running(&pod) {
			s.Annotations[pod.Name], s.Containers[pod.Name] = pod.Annotations, pod.Status.ContainerStatuses[0].State
		}
	}
	return s
}

func testUpgrade(t *testing.T) {
	installLastRelease(t)
	namespace := harness.Namespace(t)
	policy := &v1alpha1.GPUPolicy{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: "team"}}
	policy.Spec.Placement.Tolerations = []corev1.Toleration{{Key: "from-the-policy", Operator: corev1.TolerationOpExists}}
	// They take a card each. The first one's is then cordoned.
	onCordoned, steady := harness.Pod(namespace, "on-cordoned", "0.55", "--memory", "1Gi"), harness.Pod(namespace, "steady", "0.6", "--memory", "1Gi", "--busy", "50")
	harness.Create(t, policy, onCordoned, steady)
	for _, pod := range []*corev1.Pod{onCordoned, steady} {
		harness.AwaitPod(t, pod, "running", harness.Running)
		harness.ExpectCards(t, pod, "main", harness.Grants(t, pod, "main")[0].UUID)
	}
	kubectl(t, `patch gpunode sandbox --type=merge --patch {"spec":{"cordonedCards":["`+harness.Grants(t, onCordoned, "main")[0].UUID+`"]}}`)
	before := readStored(t, namespace)
	expectUndisturbed := func(by string) {
		t.Helper()
		if diff := cmp.Diff(before, readStored(t, namespace)); diff != "" {
			t.Errorf("%s changed (-before +after):\n%s", by, diff)
		}
	}

	kubectl(t, "delete quota by-hand -n gpuslice-system")
	// This is the hardest way, which leaves every new value unset and the old CRDs in place.
	helm(t, "upgrade", sandbox.ReleaseName, packagedChart(), "--reuse-values", "--wait")
	harness.Must(t, harness.Cluster.AwaitReady(t.Context(), sandbox.Webhook, sandbox.Scheduler, sandbox.Agent))
	expectVersion(t)
	expectUndisturbed("the upgrade")
	expectDiagnosis(t, "warning levels: card 0 of node sandbox shows a weaker level than it has", "helm show crds")

	// The new webhook knows the policy, and the new scheduler the cordon and the bookings.
	// Only the cordoned card has room for the larger pod.
	fresh, larger := harness.Pod(namespace, "fresh", "0.35", "--list"), harness.Pod(namespace, "larger", "0.42")
	harness.Create(t, fresh, larger)
	harness.ExpectCards(t, placed(t, fresh), "main", harness.Grants(t, steady, "main")[0].UUID)
	expectText(t, fresh.Annotations[share.ChangesAnnotation], "from-the-policy")
	harness.AwaitPod(t, fresh, "done", func(pod *corev1.Pod) bool { return pod.Status.Phase == corev1.PodSucceeded })
	harness.AwaitPod(t, larger, "unschedulable", func(pod *corev1.Pod) bool {
		return harness.Condition(pod, corev1.PodScheduled).Reason == corev1.PodReasonUnschedulable
	})

	// The new agent holds a container that the old one admitted to its limit.
	_, err := harness.Cluster.Exec(t.Context(), "kubectl", "exec", "-n", namespace, steady.Name, "--", "gpuload", "--memory", "10Gi", "--for", "1m")
	if exit, ok := errors.AsType[*exec.ExitError](err); !ok || exit.ExitCode() != 137 {
		t.Errorf("a process past the limit ended with %v, want a kill", err)
	}

	kubectl(t, "apply --server-side --force-conflicts -f "+crds(t))
	applyRenderedChart(t)
	useHostNetwork(t)
	expectHealthy(t)
	expectUndisturbed("kubectl apply")
	for _, pod := range []*corev1.Pod{onCordoned, steady} {
		harness.AwaitProcess(t, pod, func(p driver.Process) bool { return p.Ended.IsZero() })
	}
}

// applyRenderedChart applies all that `helm template` prints, hooks too, over the live installation.
func applyRenderedChart(t *testing.T) {
	const revisions = "get replicasets,controllerrevisions -n gpuslice-system -o name"
	before := kubectl(t, revisions)
	kubectl(t, "apply -f "+render(t, sandbox.ReleaseName, save(t, helm(t, "get", "values", sandbox.ReleaseName, "--output=yaml"))))
	kubectl(t, "wait job/gpuslice-cleanup -n gpuslice-system --for=condition=Complete --timeout=3m")
	expectText(t, kubectl(t, "logs job/gpuslice-cleanup -n gpuslice-system"), "still installed")
	if diff := cmp.Diff(before, kubectl(t, revisions)); diff != "" {
		t.Errorf("kubectl apply replaced pods (-before +after):\n%s", diff)
	}
}

// useHostNetwork also shows that helm can still upgrade what kubectl has applied.
func useHostNetwork(t *testing.T) {
	helm(t, "upgrade", sandbox.ReleaseName, packagedChart(), "--reset-then-reuse-values", "--wait",
		"--set", "webhook.hostNetwork=true,webhook.replicas=1,webhook.metricsPort=9480,webhook.healthPort=9481")
	harness.Must(t, harness.Cluster.AwaitReady(t.Context(), sandbox.Webhook))
}
