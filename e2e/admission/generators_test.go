package admission

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"pgregory.net/rapid"

	"github.com/gpuslice/gpuslice/api/v1alpha1"
)

// The generators draw YAML from small vocabularies, so that a pod and its
// policies often speak of the same container, key or amount.

func oneOf(t *rapid.T, choices ...string) string { return rapid.SampledFrom(choices).Draw(t, "choice") }

// rarely returns one of the choices, or more often nothing. It shrinks to nothing.
func rarely(t *rapid.T, choices ...string) string {
	if rapid.Uint8().Draw(t, "chance")%4 != 3 {
		return ""
	}
	return oneOf(t, choices...)
}

// often is the reverse of rarely.
func often(t *rapid.T, choices ...string) string {
	if rapid.Uint8().Draw(t, "chance")%4 == 3 {
		return ""
	}
	return oneOf(t, choices...)
}

// mapping joins the members that are not empty.
func mapping(members ...string) string {
	return "{" + strings.Join(slices.DeleteFunc(members, func(m string) bool { return m == "" }), ", ") + "}"
}

var (
	containerNames = []string{
		"main", "worker", "log-shipper", "gke-gcsfuse-sidecar", "istio-proxy", "istio-init", "linkerd-proxy",
		"vault-agent", "vault-agent-init", "spark-kubernetes-executor", strings.Repeat("n", 63),
	}
	tolerations = []string{
		"{operator: Exists}", "{key: nvidia.com/gpu, operator: Exists}", "{key: nvidia.com/gpu, value: present, effect: NoSchedule}",
		"{key: sku, value: gpu}", "{key: spot, operator: Exists, effect: NoExecute, tolerationSeconds: 5}",
	}
	terms = []string{
		"{matchExpressions: [{key: zone, operator: In, values: [a, b]}]}", "{matchExpressions: [{key: zone, operator: Exists}, {key: cores, operator: Gt, values: ['8']}]}",
		"{matchFields: [{key: metadata.name, operator: In, values: [node]}]}", "{matchExpressions: [{key: gpuslice.dev/enabled, operator: In, values: ['true']}]}",
	}
	// amounts holds the quantities of each resource, in rising order.
	amounts = map[string][]string{"cpu": {"50m", "300m", "1", "4", "8"}, "memory": {"32Mi", "200Mi", "1Gi", "8Gi", "16Gi"}}
)

func someOf(t *rapid.T, choices []string, least int) string {
	return "[" + strings.Join(rapid.SliceOfNDistinct(rapid.SampledFrom(choices), least, 3, rapid.ID).Draw(t, "items"), ", ") + "]"
}

func nodeAffinity(t *rapid.T, terms []string) string {
	return "nodeAffinity: " + mapping(
		often(t, "requiredDuringSchedulingIgnoredDuringExecution: {nodeSelectorTerms: "+someOf(t, terms, 1)+"}"),
		rarely(t, "preferredDuringSchedulingIgnoredDuringExecution: [{weight: 5, preference: "+oneOf(t, terms...)+"}]"))
}

// rising returns the formats, filled with amounts that do not fall, and each left out now and then.
func rising(t *rapid.T, resource string, formats ...string) (members []string) {
	step := 0
	for _, format := range formats {
		step = rapid.IntRange(step, len(amounts[resource])-1).Draw(t, "step")
		members = append(members, oneOf(t, "", fmt.Sprintf(format, amounts[resource][step])))
	}
	return members
}

func drawContainer(t *rapid.T, name string, gpu []string) corev1.Container {
	cpu, memory := rising(t, "cpu", "cpu: %s", "cpu: %s"), rising(t, "memory", "memory: %s", "memory: %s")
	return parse[corev1.Container](mapping(
		"name: "+name, "image: "+oneOf(t, "app", "auto"),
		"resources: "+mapping("requests: "+mapping(cpu[0], memory[0]), "limits: "+mapping(cpu[1], memory[1], oneOf(t, gpu...))),
		rarely(t, "env: [{name: A, value: $(GPUSLICE_MEMORY_MIB)}]", "env: [{name: NVIDIA_VISIBLE_DEVICES, value: all}, {name: B}, {name: NVIDIA_VISIBLE_DEVICES}]",
			"env: [{name: TF_FORCE_GPU_ALLOW_GROWTH, value: 'false'}, {name: GPUSLICE_MEMORY_MIB, value: '1'}]"),
	))
}

// styles pairs ways of asking in annotations with ways of asking in limits that mostly go with them.
var styles = []struct{ annotations, limits []string }{
	{[]string{""}, []string{"", "nvidia.com/gpu: 1", "nvidia.com/gpu: 3", "nvidia.com/gpu: 0"}},
	{
		[]string{"gpuslice.dev/gpu: 1/3", "gpuslice.dev/gpu: 12.5%", "gpuslice.dev/memory: 1G", "gpuslice.dev/compute: '50', gpuslice.dev/cards: '3'", "gpuslice.dev/gpu: '0'"},
		[]string{"", "", "nvidia.com/gpu: 3", "gpuslice.dev/cards: 3", "gpuslice.dev/memory: 1G"},
	},
	{[]string{""}, []string{"gpuslice.dev/compute: 25", "", "gpuslice.dev/compute: 50, gpuslice.dev/cards: 3", "gpuslice.dev/memory: 10G, nvidia.com/gpu: 3", "gpuslice.dev/cards: 1"}},
	{
		[]string{"", "nvidia.com/use-gputype: A10"},
		[]string{"nvidia.com/gpumem: 5k, nvidia.com/gpu: 2", "", "nvidia.com/gpumem-percentage: 30", "nvidia.com/gpucores: 20", "tencent.com/vcuda-core: 100, tencent.com/vcuda-memory: 8", "aliyun.com/gpu-mem: 2"},
	},
	{[]string{"gpu-fraction: '0.5'", "gpu-memory: '100', gpu-fraction-num-devices: '2'"}, []string{""}},
	{[]string{""}, []string{""}},
}

func drawPod(t *rapid.T) *corev1.Pod {
	style := rapid.SampledFrom(styles).Draw(t, "style")
	pod := &corev1.Pod{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Pod"}, ObjectMeta: metav1.ObjectMeta{Name: "p"}}
	pod.Labels = parse[map[string]string](mapping(often(t, "app: a"), rarely(t, "spark-role: executor")))
	pod.Annotations = parse[map[string]string](mapping(oneOf(t, style.annotations...), rarely(t, "note: mine", "gpuslice.dev/models: T4", "gpuslice.dev/allocation: forged", "gpuslice.dev/limits: forged")))
	for _, injector := range [][]string{
		{"gke-gcsfuse/volumes: 'true'", "gke-gcsfuse/cpu-request: '%s'", "gke-gcsfuse/cpu-limit: '%s'"},
		{"sidecar.istio.io/inject: 'true'", "sidecar.istio.io/proxyCPU: '%s'", "sidecar.istio.io/proxyCPULimit: '%s'"},
		{"linkerd.io/inject: enabled", "config.linkerd.io/proxy-cpu-request: '%s'", "config.linkerd.io/proxy-cpu-limit: '%s'"},
		{"vault.hashicorp.com/agent-inject: 'true'", "vault.hashicorp.com/agent-requests-cpu: '%s'", "vault.hashicorp.com/agent-limits-cpu: '%s'"},
	} {
		if rarely(t, "injected") != "" {
			pair := rising(t, "cpu", injector[1:]...)
			maps.Copy(pod.Annotations, parse[map[string]string](mapping(injector[0], pair[0], oneOf(t, pair[1], fmt.Sprintf(injector[2], "0")))))
		}
	}
	pod.Spec = parse[corev1.PodSpec](mapping(
		rarely(t, "tolerations: "+someOf(t, tolerations, 0)),
		rarely(t, "affinity: {}", "affinity: {"+nodeAffinity(t, append([]string{"{}"}, terms...))+"}"),
		rarely(t, "schedulerName: default-scheduler", "schedulerName: gpuslice-spread", "schedulerName: hub-user-scheduler", "resources: {limits: {cpu: 32, memory: 64Gi}}"),
	))
	for i, name := range rapid.SliceOfNDistinct(rapid.SampledFrom(containerNames), 1, 4, rapid.ID).Draw(t, "containers") {
		c := drawContainer(t, name, style.limits)
		switch list := oneOf(t, "app", "init", "native"); {
		case i == 0 || list == "app":
			pod.Spec.Containers = append(pod.Spec.Containers, c)
		case list == "native":
			c.RestartPolicy = new(corev1.ContainerRestartPolicyAlways)
			fallthrough
		default:
			pod.Spec.InitContainers = append(pod.Spec.InitContainers, c)
		}
	}
	return pod
}

func drawPolicy(t *rapid.T, name string) *v1alpha1.GPUPolicy {
	var sidecars []string
	for _, glob := range rapid.SliceOfNDistinct(rapid.SampledFrom([]string{"*", "*-proxy", "gke-*", "vault-agent", "log-*", "istio-init"}), 0, 2, rapid.ID).Draw(t, "globs") {
		cpu := rising(t, "cpu", "cpu: %s", "cpu: %s", "cpu: %s")
		memory := rising(t, "memory", "memory: %s", "memory: %s")
		if strings.Join(cpu, "")+strings.Join(memory, "") != "" {
			sidecars = append(sidecars, mapping("name: '"+glob+"'", "requests: "+mapping(cpu[0], memory[0]), "limits: "+mapping(cpu[1], memory[1]), "max: "+mapping(cpu[2])))
		}
	}
	p := &v1alpha1.GPUPolicy{TypeMeta: metav1.TypeMeta{APIVersion: v1alpha1.GroupVersion.String(), Kind: "GPUPolicy"}, ObjectMeta: metav1.ObjectMeta{Name: name}}
	p.Spec = parse[v1alpha1.GPUPolicySpec](mapping(
		rarely(t, "selector: {matchLabels: {app: a}}", "priority: 1", "dryRun: true"),
		often(t, "dialects: [hami, gpu-manager, gpushare, kai]"),
		"share: "+mapping(often(t, "default: {gpu: 1/3}", "default: {memory: 1G, compute: 10}"), rarely(t, "max: {memory: 20Gi, gpu: 1/2}")),
		"placement: "+mapping(
			often(t, "replaceSchedulers: ['*-scheduler']"), rarely(t, "profile: gpuslice-spread", "models: [T4]"),
			rarely(t, "tolerations: "+someOf(t, tolerations, 0)), rarely(t, nodeAffinity(t, terms))),
		"sidecars: ["+strings.Join(sidecars, ", ")+"]",
		rarely(t, "spark: {executor: {gpu: 1/7}}", "enforcement: {memory: Warn}"),
	))
	return p
}
