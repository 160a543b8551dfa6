package mainjob

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/e2e/internal/harness"
	"github.com/gpuslice/gpuslice/e2e/internal/sandbox"
)

// TestUnderTheGPUOperator runs NVIDIA's runtime as the operator configures it, on a node with no CDI spec that names a card.
func TestUnderTheGPUOperator(t *testing.T) {
	harness.NeedKubelet(t)
	harness.Exec(t, "kubectl", "label", "--overwrite", "node", sandbox.NodeName, "nvidia.com/gpu.deploy.client=true")
	harness.Exec(t, "rm", sandbox.CDISpec)
	t.Cleanup(func() {
		ctx := context.WithoutCancel(t.Context())
		harness.Must(t, errors.Join(harness.Cluster.GenerateCDISpec(ctx), harness.Cluster.Install(ctx, sandbox.Release{})))
		awaitOneWebhookRelease(t)
	})

	t.Run("bare UUIDs start no pod until the names are qualified", func(t *testing.T) {
		installPreset(t, "handOver.deviceNames=UUID")
		pod := harness.Pod(harness.Namespace(t), "bare", "0.25", "--memory", "1Gi")
		pod.Spec.RestartPolicy = corev1.RestartPolicyAlways
		harness.Create(t, pod)
		harness.AwaitPod(t, pod, "placed", harness.Bound)
		awaitEvent(t, pod, "Failed", "unresolvable CDI devices management.nvidia.com/gpu="+cardOf(t, pod))

		installPreset(t)
		harness.AwaitPod(t, pod, "ready", func(p *corev1.Pod) bool { return harness.Condition(p, corev1.PodReady).Status == corev1.ConditionTrue })
		harness.ExpectCards(t, pod, "main", cardOf(t, pod))
	})
	t.Run("nine quarters on two cards", TestNineQuartersOnTwoCards)
	t.Run("an overrun is refused", TestOverrunIsRefusedAndNothingIsKilled)
	t.Run("an overrun is stopped", TestOverrunIsKilledAndNeighbourRunsOn)
	t.Run("a dropped variable is noticed in a container that ends at once", func(t *testing.T) { testDroppedVariable(t, "--list") })

	// The agent would mend the variable of any pod whose creation it sees.
	installPreset(t, "agent.nriSocket=/run/no-nri/nri.sock")
	t.Run("without NRI a container gets several cards", func(t *testing.T) {
		pod := harness.Pod(harness.Namespace(t), "both", "2")
		harness.Create(t, pod)
		harness.AwaitPod(t, pod, "running", harness.Running)
		harness.ExpectCards(t, pod, "main", pod.Annotations[share.DevicesPrefix+"main"])
	})
	t.Run("without NRI a dropped variable is noticed", func(t *testing.T) { testDroppedVariable(t, "--keep-going") })
}

func testDroppedVariable(t *testing.T, args ...string) {
	const accept = "accept-nvidia-visible-devices-envvar-when-unprivileged"
	harness.Must(t, harness.Cluster.ConfigureToolkit(t.Context(), accept+"=false"))
	defer func() { harness.Must(t, harness.Cluster.ConfigureToolkit(t.Context(), accept+"=true")) }()
	expectNoCard(t, accept, args...)
}

func TestACDISpecThatGivesNoCardIsNoticed(t *testing.T) {
	harness.NeedKubelet(t)
	harness.Exec(t, "sed", "--in-place", "s|path: /dev/nvidia|path: /dev/other|", sandbox.CDISpec)
	defer func() { harness.Must(t, harness.Cluster.GenerateCDISpec(t.Context())) }()
	expectNoCard(t, "nvidia-ctk cdi generate", "--list")
}

func expectNoCard(t *testing.T, fix string, args ...string) {
	t.Helper()
	pod := harness.Pod(harness.Namespace(t), "cardless", "0.25", args...)
	harness.Create(t, pod)
	harness.ExpectCards(t, pod, "main", "none")
	awaitEvent(t, pod, "GPUCardMissing", fix)
}

func installPreset(t *testing.T, set ...string) {
	t.Helper()
	preset, err := os.ReadFile(filepath.Join(harness.Cluster.Checkout, "charts/gpuslice/presets/gpu-operator.yaml"))
	harness.Must(t, err)
	harness.Must(t, harness.Cluster.Install(t.Context(), sandbox.Release{Values: string(preset), Set: append(set, "webhook.replicas=1")}))
	awaitOneWebhookRelease(t)
}

// awaitOneWebhookRelease waits until no pod is left that would admit by the last configuration.
func awaitOneWebhookRelease(t *testing.T) {
	t.Helper()
	harness.Eventually(t, "the old webhook to go", func(ctx context.Context) error {
		var pods corev1.PodList
		err := harness.Cluster.Client.List(ctx, &pods, client.InNamespace(sandbox.Namespace), sandbox.Webhook.Selector())
		for _, pod := range pods.Items {
			if pod.DeletionTimestamp != nil {
				return fmt.Errorf("%s is ending", pod.Name)
			}
		}
		return err
	})
}

func awaitEvent(t *testing.T, pod *corev1.Pod, reason string, parts ...string) {
	t.Helper()
	harness.Eventually(t, fmt.Sprintf("the Event %s with %q", reason, parts), func(ctx context.Context) error {
		events, err := harness.Events(ctx, pod)
		for _, event := range events {
			if event.Reason == reason && containsAll(event.Message, parts...) {
				t.Log(event.Message)
				return nil
			}
		}
		return errors.Join(errors.New("there is none"), err)
	})
}
