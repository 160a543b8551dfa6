package admission

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	apivalidation "k8s.io/apimachinery/pkg/api/validation"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/e2e/internal/harness"
)

func kubectlApply(t *testing.T, namespace, manifest string, flags ...string) error {
	t.Helper()
	file := filepath.Join(t.TempDir(), "pods.yaml")
	harness.Must(t, os.WriteFile(file, []byte(manifest), 0o600))
	_, err := harness.Cluster.Exec(t.Context(), "kubectl", append([]string{"apply", "--filename", file, "--namespace", namespace, "--validate=false"}, flags...)...)
	return err
}

func barePod(name, annotations, container, spec string) string {
	return fmt.Sprintf("---\n{apiVersion: v1, kind: Pod, metadata: {name: %s, annotations: {%s}}, spec: {containers: [{name: main, image: one, %s}], %s}}\n",
		name, annotations, container, spec)
}

func TestAPodsManifestCanBeAppliedAgain(t *testing.T) {
	t.Parallel()
	needNodes(t)
	const quarter, oneCard = `gpuslice.dev/gpu: "0.25"`, "resources: {limits: {nvidia.com/gpu: 1}}"
	const placed = `tolerations: [{key: own}], affinity: {nodeAffinity: {requiredDuringSchedulingIgnoredDuringExecution:
  {nodeSelectorTerms: [{matchExpressions: [{key: zone, operator: Exists}]}]}}}`
	manifests := barePod("count", quarter, oneCard, "") +
		barePod("defaulted", "", oneCard, placed+", schedulerName: default-scheduler") +
		barePod("rounded", "", "resources: {limits: {gpuslice.dev/compute: 50, gpuslice.dev/cards: 3, gpuslice.dev/memory: 1G}}", "") +
		barePod("variables", quarter, "env: [{name: A, value: a}, {name: NVIDIA_VISIBLE_DEVICES, value: all}, {name: B}]", "") +
		barePod("hami", "nvidia.com/use-gputype: T4", "resources: {limits: {nvidia.com/gpu: 1, nvidia.com/gpumem: 3000}}", "schedulerName: hami-scheduler") +
		barePod("kai", `gpu-fraction: "0.5"`, "", "schedulerName: kai-scheduler") +
		barePod("capped", "", "resources: {limits: {cpu: 0}}", "")

	for name, flags := range map[string][]string{"by the client": nil, "by the server": {"--server-side"}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			namespace, c := harness.Namespace(t), harness.Cluster.Client
			applyPolicy(t, namespace, "all", "dialects: [hami, kai], share: {default: {gpu: 1/3}}, placement: {tolerations: [{key: sku}]}, sidecars: [{name: main, max: {cpu: 4}}]")
			harness.Must(t, kubectlApply(t, namespace, manifests, flags...))
			// The stock scheduler binds the one pod that has no share, which changes its spec.
			harness.AwaitPod(t, harness.Pod(namespace, "capped", ""), "bound", harness.Bound)
			var before, after corev1.PodList
			harness.Must(t, c.List(t.Context(), &before, client.InNamespace(namespace)))

			applyPolicy(t, namespace, "later", "priority: 1, share: {default: {gpu: 10%}, max: {compute: 10}}")
			harness.Must(t, kubectlApply(t, namespace, strings.ReplaceAll(manifests, "image: one", "image: two"), flags...))
			harness.Must(t, c.List(t.Context(), &after, client.InNamespace(namespace)))
			for i, pod := range before.Items {
				pod.Spec.Containers[0].Image = "two"
				expect(t, "pod "+pod.Name, pod.Spec, after.Items[i].Spec)
			}

			for _, edited := range []string{
				barePod("count", quarter, "resources: {limits: {nvidia.com/gpu: 2}}", ""),
				barePod("hami", "", "resources: {limits: {nvidia.com/gpu: 1, nvidia.com/gpumem: 4000}}", "schedulerName: hami-scheduler"),
			} {
				expectError(t, "a real edit", kubectlApply(t, namespace, edited, flags...), "may not change fields")
			}
		})
	}
}

func annotationBytes(pod *corev1.Pod) (size int) {
	for key, value := range pod.Annotations {
		size += len(key) + len(value)
	}
	return size
}

func TestAnUpdateCannotUseTheRoomForTheRecords(t *testing.T) {
	t.Parallel()
	namespace, c := harness.Namespace(t), harness.Cluster.Client
	pod := limitedPod(namespace, "full", "gpuslice.dev/compute: 50, gpuslice.dev/cards: 2")
	pod.Spec.InitContainers = []corev1.Container{{Name: "plain", Image: "plain"}}
	harness.Create(t, pod)
	limits, err := share.LimitsOf(pod.Annotations)
	harness.Must(t, err)
	free := apivalidation.TotalAnnotationSizeLimitB - annotationBytes(pod) - limits.ReservedAnnotationBytes()
	// The limit is in bytes, and a letter can take two.
	grow := func(key string, by int) client.Patch {
		return mergePatch(`{"metadata":{"annotations":{%q:%q}}}`, key, "é"+strings.Repeat("x", by-len(key)-len("é")))
	}

	const refusal = "that gpuslice needs for its records"
	harness.Eventually(t, "the API server to load the admission policy", func(ctx context.Context) error {
		if err := c.Patch(ctx, pod.DeepCopy(), grow("a", free+1), client.DryRunAll); err == nil || !strings.Contains(err.Error(), refusal) {
			return errors.Join(errors.New("one byte too many is not refused"), err)
		}
		return nil
	})
	expectError(t, "an update through status", c.Status().Patch(t.Context(), pod, grow("a", free+1)), refusal)
	expectError(t, "a padded timestamp", c.Patch(t.Context(), pod, grow(share.WokenAnnotation, free+1)), refusal)
	harness.Must(t, c.Patch(t.Context(), pod, grow("a", free)))

	wake := mergePatch(`{"metadata":{"annotations":{%q:"2026-01-01T00:00:00.123456789Z"}}}`, share.WokenAnnotation)
	harness.Must(t, c.Status().Patch(t.Context(), pod, wake))
	binding := &corev1.Binding{Target: corev1.ObjectReference{Name: "node"}}
	binding.Name, binding.Annotations = pod.Name, map[string]string{share.AllocationAnnotation: strings.Repeat("x", limits.ReservedAnnotationBytes()-256)}
	harness.Must(t, c.SubResource("binding").Create(t.Context(), pod, binding))
	harness.Must(t, c.Status().Patch(t.Context(), pod, mergePatch(`{"status":{"message":"written"}}`)))
	harness.Must(t, c.Patch(t.Context(), pod, grow("a", free-1)))

	padded := harness.Pod(namespace, "padded", "0.25")
	padded.Annotations["a"] = strings.Repeat("x", apivalidation.TotalAnnotationSizeLimitB-800)
	_, err = dryRun(t.Context(), padded)
	expectError(t, "a pod that only its Binding would take past the limit", err, "256 KiB")
}
