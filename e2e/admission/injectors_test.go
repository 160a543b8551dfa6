package admission

import (
	"context"
	"encoding/json"
	"encoding/pem"
	"errors"
	"maps"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/webhook/admission"

	"github.com/gpuslice/gpuslice/e2e/internal/harness"
)

// orders names a configuration that API servers call before gpuslice's, and one that they call after.
var orders = map[string]string{"before": "0-", "after": "zz-"}

// register has a webhook, which like the real injectors is never called twice,
// edit the pods of a new namespace. It returns the namespace.
func register(t *testing.T, order string, edit func(*corev1.Pod)) string {
	t.Helper()
	namespace := harness.Namespace(t)
	server := httptest.NewTLSServer(&admission.Webhook{Handler: admission.HandlerFunc(func(_ context.Context, request admission.Request) admission.Response {
		var pod corev1.Pod
		if err := json.Unmarshal(request.Object.Raw, &pod); err != nil {
			return admission.Denied(err.Error())
		}
		pod.Labels = map[string]string{"marker": pod.Labels["marker"], "seen": "true"}
		edit(&pod)
		edited, _ := json.Marshal(&pod) // A pod always marshals.
		return admission.PatchResponseFromRaw(request.Object.Raw, edited)
	})})
	configuration := &admissionv1.MutatingWebhookConfiguration{
		ObjectMeta: metav1.ObjectMeta{Name: orders[order] + namespace},
		Webhooks: []admissionv1.MutatingWebhook{parse[admissionv1.MutatingWebhook](`{name: injector.example.com, admissionReviewVersions: [v1], sideEffects: None,
			timeoutSeconds: 30, namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: ` + namespace + `}},
			rules: [{apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}]}`)},
	}
	configuration.Webhooks[0].ClientConfig = admissionv1.WebhookClientConfig{
		URL: &server.URL, CABundle: pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw}),
	}
	harness.Create(t, configuration)
	t.Cleanup(func() {
		harness.Must(t, harness.Cluster.Client.Delete(context.Background(), configuration))
		server.Close()
	})
	harness.Eventually(t, "the API server to call the injector", func(ctx context.Context) error {
		if pod, err := dryRun(ctx, harness.Pod(namespace, "probe", "")); err != nil || pod.Labels["seen"] != "" {
			return err
		}
		return errors.New("it did not")
	})
	return namespace
}

// inject plays the four injectors, each with its own way of reading a request and a limit.
func inject(pod *corev1.Pod) {
	// read gives each annotation or else its default, for the cpu and then the memory.
	read := func(keys [4]string, defaults ...string) (amounts [4]string, given [4]bool) {
		for i, key := range keys {
			if amounts[i], given[i] = pod.Annotations[key]; !given[i] {
				amounts[i] = defaults[i]
			}
		}
		return amounts, given
	}
	add := func(name string, amounts [4]string, omitted ...string) {
		c := corev1.Container{Name: name, Image: name, RestartPolicy: new(corev1.ContainerRestartPolicyAlways)}
		c.Resources.Requests, c.Resources.Limits = corev1.ResourceList{}, corev1.ResourceList{}
		for i, amount := range amounts {
			if !slices.Contains(omitted, amount) {
				[]corev1.ResourceList{c.Resources.Requests, c.Resources.Limits}[i%2][[]corev1.ResourceName{"cpu", "memory"}[i/2]] = resource.MustParse(amount)
			}
		}
		pod.Spec.InitContainers = append([]corev1.Container{c}, pod.Spec.InitContainers...)
	}
	keys := func(prefix, suffixes string) (keys [4]string) {
		for i, suffix := range strings.Fields(suffixes) {
			keys[i] = prefix + suffix
		}
		return keys
	}
	switch pod.Name {
	case "gke-gcsfuse-sidecar":
		amounts, given := read(keys("gke-gcsfuse/", "cpu-request cpu-limit memory-request memory-limit"), "250m", "0", "256Mi", "0")
		for i := range amounts {
			if other := i ^ 1; !given[i] && given[other] && (amounts[other] != "0" || i%2 == 1) {
				amounts[i] = amounts[other]
			}
		}
		add(pod.Name, amounts, "0")
	case "istio-proxy":
		names := keys("sidecar.istio.io/proxy", "CPU CPULimit Memory MemoryLimit")
		amounts, given := read(names, "100m", "2", "128Mi", "1Gi")
		if given != [4]bool{} {
			amounts, _ = read(names, "", "", "", "")
		}
		add(pod.Name, amounts, "")
	case "linkerd-proxy":
		amounts, _ := read(keys("config.linkerd.io/proxy-", "cpu-request cpu-limit memory-request memory-limit"), "", "", "", "")
		add(pod.Name, amounts, "")
	case "vault-agent":
		amounts, _ := read(keys("vault.hashicorp.com/agent-", "requests-cpu limits-cpu requests-mem limits-mem"), "250m", "500m", "64Mi", "128Mi")
		add(pod.Name, amounts, "")
	}
}

func TestSidecarsComeOutTheSameWhicheverWebhookRunsFirst(t *testing.T) {
	t.Parallel()
	const gcsfuse, fuse, vault = "gke-gcsfuse-sidecar", `gke-gcsfuse/volumes: "true", `, `vault.hashicorp.com/agent-inject: "true", `
	for order := range orders {
		t.Run(order, func(t *testing.T) {
			t.Parallel()
			namespace := register(t, order, inject)
			applyPolicy(t, namespace, "sizes", `sidecars: [{name: "gke-*-sidecar", requests: {cpu: 500m, memory: 1Gi}, limits: {cpu: 4, memory: 8Gi}, max: {cpu: 6}},
				{name: "*-proxy", requests: {cpu: 300m}}, {name: vault-agent, requests: {memory: 1Gi}}]`)
			for _, tc := range []struct{ sidecar, annotations, requests, limits, warning, refusal string }{
				{sidecar: gcsfuse, annotations: fuse + `gke-gcsfuse/cpu-limit: "10"`, refusal: "at most 6"},
				{sidecar: gcsfuse, annotations: fuse + `gke-gcsfuse/cpu-limit: "0"`, requests: "cpu: 500m, memory: 1Gi", limits: "cpu: 6, memory: 8Gi", warning: "gets the max"},
				{sidecar: gcsfuse, annotations: fuse, requests: "cpu: 500m, memory: 1Gi", limits: "cpu: 4, memory: 8Gi"},
				{sidecar: gcsfuse, annotations: fuse + "gke-gcsfuse/memory-limit: 512Mi", requests: "cpu: 500m, memory: 512Mi", limits: "cpu: 4, memory: 512Mi"},
				{sidecar: gcsfuse, annotations: fuse + "gke-gcsfuse/memory-request: 9Gi", requests: "cpu: 500m, memory: 9Gi", limits: "cpu: 4, memory: 9Gi"},
				{sidecar: gcsfuse, annotations: fuse + `gke-gcsfuse/memory-limit: "0"`, requests: "cpu: 500m, memory: 1Gi", limits: "cpu: 4"},
				{sidecar: "istio-proxy", annotations: `sidecar.istio.io/inject: "true"`, requests: "cpu: 300m, memory: 128Mi", limits: "cpu: 2, memory: 1Gi"},
				{sidecar: "istio-proxy", requests: "cpu: 300m, memory: 128Mi", limits: "cpu: 2, memory: 1Gi"},
				{sidecar: "istio-proxy", annotations: "sidecar.istio.io/proxyCPULimit: 200m", requests: "cpu: 200m, memory: 128Mi", limits: "cpu: 200m, memory: 1Gi"},
				{sidecar: "linkerd-proxy", annotations: "linkerd.io/inject: enabled", requests: "cpu: 300m"},
				{sidecar: "linkerd-proxy", requests: "cpu: 300m"},
				{sidecar: "vault-agent", annotations: vault, requests: "cpu: 250m, memory: 1Gi", limits: "cpu: 500m, memory: 1Gi"},
				{sidecar: "vault-agent", annotations: vault + `vault.hashicorp.com/agent-limits-mem: ""`, requests: "cpu: 250m, memory: 1Gi", limits: "cpu: 500m"},
			} {
				what := tc.sidecar + " with {" + tc.annotations + "}"
				pod := harness.Pod(namespace, tc.sidecar, "0.25")
				maps.Copy(pod.Annotations, parse[map[string]string]("{"+tc.annotations+"}"))
				c, warnings := clientWithWarnings(t)
				err := c.Create(t.Context(), pod, client.DryRunAll)
				if tc.refusal != "" {
					expectError(t, what, err, tc.refusal)
					continue
				}
				harness.Must(t, err)
				sidecar := pod.Spec.InitContainers[0]
				expect(t, what, parse[corev1.ResourceRequirements]("{requests: {"+tc.requests+"}, limits: {"+tc.limits+"}}"), sidecar.Resources)
				expect(t, "the variables of "+what, []corev1.EnvVar{{Name: "NVIDIA_VISIBLE_DEVICES", Value: "void"}}, sidecar.Env)
				if got := warnings.String(); !strings.Contains(got, tc.warning) || tc.warning == "" && got != "" {
					t.Errorf("%s drew the warnings %q, want %q", what, got, tc.warning)
				}
			}
		})
	}
}

func TestAGPUThatAnotherWebhookAddsBecomesAShare(t *testing.T) {
	t.Parallel()
	for order := range orders {
		namespace := register(t, order, func(pod *corev1.Pod) {
			pod.Spec.Containers[0].Resources.Limits = parse[corev1.ResourceList]("nvidia.com/gpu: 1")
		})
		applyPolicy(t, namespace, "thirds", "share: {default: {gpu: 1/3}}")
		pod, err := dryRun(t.Context(), harness.Pod(namespace, "p", ""))
		harness.Must(t, err)
		expect(t, "the share when the other runs "+order, "33.3% of a card", shareOf(t, pod))
	}
}
