package admission

import (
	"context"
	"errors"
	"fmt"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuslice/gpuslice/e2e/internal/harness"
)

func TestAPolicyNeverMakesAPodBreakALimitRange(t *testing.T) {
	t.Parallel()
	rules := map[string]string{
		"limit": "limits: {memory: 300Mi}", "max": "max: {memory: 8Gi}", "tiny": "requests: {memory: 1Mi}, limits: {memory: 2Mi}",
		"huge": "requests: {memory: 6Gi}", "wide": "requests: {memory: 64Mi}, limits: {memory: 4Gi}",
	}
	for name, items := range map[string]string{
		"a minimum":    "{type: Container, min: {memory: 16Mi}}",
		"a default":    "{type: Container, default: {memory: 1Gi}, defaultRequest: {memory: 512Mi}}",
		"all bounds":   "{type: Container, min: {memory: 16Mi}, max: {memory: 2Gi}, maxLimitRequestRatio: {memory: 3}}",
		"a pod's most": "{type: Container, default: {memory: 512Mi}}, {type: Pod, max: {memory: 2Gi}}",
	} {
		for order := range orders {
			t.Run(name+" "+order, func(t *testing.T) {
				t.Parallel()
				namespace := register(t, order, inject)
				for label, rule := range rules {
					harness.Create(t, newPolicy(namespace, label, "selector: {matchLabels: {marker: "+label+"}}, sidecars: [{name: '*-*', "+rule+"}]"))
				}
				applyPolicy(t, namespace, "probe", "sidecars: [{name: linkerd-proxy, requests: {cpu: 1m}}]")
				// A watch keeps its order, so the second shows that the first has been seen.
				for i, items := range []string{items, "{type: Container, min: {cpu: 7m}}"} {
					limitRange := &corev1.LimitRange{Spec: parse[corev1.LimitRangeSpec]("limits: [" + items + "]")}
					limitRange.Namespace, limitRange.Name = namespace, fmt.Sprint("range", i)
					harness.Create(t, limitRange)
				}
				newPod := func(sidecar, label string) *corev1.Pod {
					pod := harness.Pod(namespace, sidecar, "0.25")
					pod.Labels["marker"] = label
					pod.Annotations["linkerd.io/inject"] = "enabled"
					if sidecar != "linkerd-proxy" {
						pod.Annotations = map[string]string{"gke-gcsfuse/volumes": "true"}
					}
					return pod
				}
				harness.Eventually(t, "the webhook and the API server to see the LimitRange", func(ctx context.Context) error {
					pod, err := dryRun(ctx, newPod("linkerd-proxy", "limit"))
					if err == nil && (pod.Annotations["config.linkerd.io/proxy-cpu-request"] != "7m" || pod.Spec.Containers[0].Resources.Requests.Cpu().IsZero()) {
						return errors.New("one has not")
					}
					return err
				})

				for _, sidecar := range []string{"linkerd-proxy", "gke-gcsfuse-sidecar"} {
					for label, rule := range rules {
						if _, err := dryRun(t.Context(), newPod(sidecar, label)); err != nil {
							t.Errorf("%s under {%s}: %v", sidecar, rule, err)
						}
					}
				}
			})
		}
	}
}
