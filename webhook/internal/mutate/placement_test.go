package mutate

import (
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuslice/gpuslice/api/share"
)

func requiredNodes(pod *corev1.Pod) string {
	return describeTerms(pod.Spec.Affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution.NodeSelectorTerms...)
}

func requiring(terms string) string {
	return "nodeAffinity: {requiredDuringSchedulingIgnoredDuringExecution: {nodeSelectorTerms: [" + terms + "]}}"
}

func having(key string) string { return "{matchExpressions: [{key: " + key + ", operator: Exists}]}" }

func TestRequiredAffinityIsANDed(t *testing.T) {
	for name, tc := range map[string]struct{ pod, policy, want string }{
		"with none":               {"", having("x"), "x Exists"},
		"with every term":         {having("a") + "," + having("b"), having("x"), "a Exists and x Exists, or b Exists and x Exists"},
		"with each alternative":   {having("a"), having("x") + "," + having("z"), "a Exists and x Exists, or a Exists and z Exists"},
		"unless it already holds": {having("z"), having("x") + "," + having("z"), "z Exists"},
		"an empty term stays so":  {"{}," + having("a"), having("x"), ", or a Exists and x Exists"},
	} {
		t.Run(name, func(t *testing.T) {
			pod := scenario{limits: "nvidia.com/gpu: 1", spec: "affinity: {" + requiring(tc.pod) + "}", policy: "placement: {" + requiring(tc.policy) + "}"}.run(t)
			expect(t, "affinity", tc.want, requiredNodes(pod))
		})
	}
}

func TestTermsDoNotMultiplyWithoutBound(t *testing.T) {
	scenario{
		limits: "nvidia.com/gpu: 1", spec: "affinity: {" + requiring(strings.Repeat(having("a")+",", 513)) + "}",
		policy: "placement: {" + requiring(having("b")+","+having("c")) + "}", refusal: "at most 1024 terms",
	}.run(t)
}

func TestWholeCardsStayWithNVIDIAsPlugin(t *testing.T) {
	const preferred = "nodeAffinity: {preferredDuringSchedulingIgnoredDuringExecution: [{weight: 5, preference: {matchExpressions: [{key: a, operator: Exists}]}}]}"
	pod := scenario{limits: "nvidia.com/gpu: 2", spec: "schedulerName: volcano", policy: "placement: {tolerations: [{key: sku}], " + preferred + "}"}.run(t)
	expect(t, "spec", parse[corev1.PodSpec](`{containers: [{name: main, resources: {limits: {nvidia.com/gpu: 2}}}], schedulerName: volcano,
		tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}, {key: sku}], affinity: {`+preferred+`}}`), pod.Spec)
}

func TestAPodWithNoGPUIsUnchanged(t *testing.T) {
	s := scenario{spec: "nodeName: a", policy: "dialects: [hami, kai], share: {default: {gpu: 50%}}, placement: {tolerations: [{key: sku}], " + requiring(having("a")) + "}"}
	expect(t, "pod", parse[corev1.Pod](string(s.raw())), *s.run(t))
}

func TestADryRunChangesNothingButItsRecord(t *testing.T) {
	pod := scenario{
		limits: "nvidia.com/gpu: 1", policy: "dryRun: true, share: {default: {gpu: 50%}}",
		warning: "dry run, would change: container main: gets 50% of a card (default of GPUPolicy p)",
	}.run(t)
	delete(pod.Annotations, share.DryRunAnnotation)
	expect(t, "pod", scenario{limits: "nvidia.com/gpu: 1"}.run(t), pod)
}

func TestTolerationsAreNotDuplicated(t *testing.T) {
	for tolerations, added := range map[string]int{
		"{operator: Exists}":                                         0,
		"{key: nvidia.com/gpu, operator: Exists}":                    1,
		"{key: sku, operator: Equal, value: gpu}":                    1,
		"{key: nvidia.com/gpu, value: present}":                      2,
		"{key: nvidia.com/gpu, operator: Exists, effect: NoExecute}": 2,
	} {
		pod := scenario{limits: "nvidia.com/gpu: 1", spec: "tolerations: [" + tolerations + "]", policy: "placement: {tolerations: [{key: sku, value: gpu}]}"}.run(t)
		expect(t, "added to "+tolerations, added, len(pod.Spec.Tolerations)-1)
	}
}

func TestASharePodReachesOurScheduler(t *testing.T) {
	const placement = `placement: {profile: gpuslice-spread, replaceSchedulers: ["*user-scheduler"]}`
	for have, want := range map[string]string{"default-scheduler": "gpuslice-spread", "hub-user-scheduler": "gpuslice-spread", "gpuslice": "gpuslice"} {
		pod := scenario{annotations: quarter, spec: "schedulerName: " + have, policy: placement, shares: mainGets("25% of a card")}.run(t)
		expect(t, "in place of "+have, want, pod.Spec.SchedulerName)
	}
	runScenarios(t, map[string]scenario{
		"another scheduler":     {annotations: quarter, spec: "schedulerName: volcano", policy: placement, refusal: "replaceSchedulers"},
		"an unlisted dialect's": {annotations: quarter, spec: "schedulerName: hami-scheduler", refusal: "spec.schedulerName"},
		"no scheduler":          {annotations: quarter, spec: "nodeName: gpu-1", refusal: "nodeSelector: {kubernetes.io/hostname: gpu-1}"},
	})
}
