package spark

import (
	"strings"
	"testing"

	"github.com/gpuslice/gpuslice/webhook/internal/admit"
)

const (
	gpuToleration = "{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}"
	enabled       = `{key: gpuslice.dev/enabled, operator: In, values: ["true"]}`
	onHost        = "{key: kubernetes.io/hostname, operator: In, values: [gpu-1]}"
	gpuLimit      = `resources: {limits: {nvidia.com/gpu: "1"}}`
)

func requiring(expressions string) string {
	return "affinity: {nodeAffinity: {requiredDuringSchedulingIgnoredDuringExecution: {nodeSelectorTerms: [{matchExpressions: [" + expressions + "]}]}}}"
}

// placed is what the template of a role with a share always gains.
var placed = "schedulerName: gpuslice, tolerations: [" + gpuToleration + "], " + requiring(enabled)

func TestRewrite(t *testing.T) {
	ownFields := oneGPU + ", env: [{name: A, value: b}], tolerations: [{key: own}], " + requiring(onHost)
	copied := func(role, share string) string {
		return `template: {metadata: {annotations: {gpuslice.dev/gpu: "` + share + `"}}, spec: {
			containers: [{name: spark-kubernetes-` + role + `, env: [{name: A, value: b}], ` + gpuLimit + `}],
			schedulerName: gpuslice, tolerations: [{key: own}, ` + gpuToleration + `], ` + requiring(onHost+", "+enabled) + `}}`
	}
	const file = "spark.kubernetes.executor.podTemplateFile: /t.yaml"
	const confGPU = `spark.executor.resource.gpu.amount: "1", spark.executor.resource.gpu.vendor: nvidia.com`

	for _, tc := range []struct {
		name, policy, kind, spec, want string
		warnings                       []string
	}{{
		name: "both roles get their GPU, tolerations, affinity and variables through templates", policy: halves, kind: kubeflow,
		spec: `{driver: {` + ownFields + `}, executor: {` + ownFields + `}}`,
		want: `{driver: {` + ownFields + `, ` + copied("driver", "0.1") + `}, executor: {` + ownFields + `, ` + copied("executor", "0.5") + `}}`,
	}, {
		name: "an application without a GPU is left alone", policy: halves, kind: kubeflow,
		spec: `{driver: {tolerations: [{key: own}], ports: [{name: a}]}, executor: {annotations: {gpuslice.dev/gpu: "0"}}}`,
		want: `{driver: {tolerations: [{key: own}], ports: [{name: a}]}, executor: {annotations: {gpuslice.dev/gpu: "0"}}}`,
	}, {
		name: "a driver without a GPU keeps its own placement and gains none", policy: quarters, kind: kubeflow,
		spec: `{driver: {nodeSelector: {pool: cpu}}, executor: {` + halfCard + `}}`,
		want: `{driver: {nodeSelector: {pool: cpu}, template: {spec: {nodeSelector: {pool: cpu}, containers: [{name: spark-kubernetes-driver}]}}},
			executor: {` + halfCard + `, template: {spec: {containers: [{name: spark-kubernetes-executor}], schedulerName: gpuslice,
			tolerations: [` + gpuToleration + `, {key: new, operator: Exists}], ` + requiring(enabled) + `}}}}`,
	}, {
		name: "whole cards stay with the device plugin", policy: "{}", kind: kubeflow,
		spec: `{executor: {` + oneGPU + `}}`,
		want: `{executor: {` + oneGPU + `, template: {spec: {containers: [{name: spark-kubernetes-executor, ` + gpuLimit + `}], tolerations: [` + gpuToleration + `]}}}}`,
	}, {
		name: "another vendor's GPU is copied too", policy: halves, kind: kubeflow,
		spec: `{executor: {gpu: {name: amd.com/gpu, quantity: 2}}}`,
		want: `{executor: {gpu: {name: amd.com/gpu, quantity: 2},
			template: {spec: {containers: [{name: spark-kubernetes-executor, resources: {limits: {amd.com/gpu: "2"}}}]}}}}`,
	}, {
		name: "Spark's container is found behind a sidecar, and unknown fields survive", policy: "{}", kind: kubeflow,
		spec: `{future: 1, executor: {` + halfCard + `, env: [{name: A}], template: {spec: {future: 2, containers: [{name: first}, {name: spark-kubernetes-executor, future: 3}]}}}}`,
		want: `{future: 1, executor: {` + halfCard + `, env: [{name: A}], template: {spec: {future: 2, ` + placed + `,
			containers: [{name: first}, {name: spark-kubernetes-executor, future: 3, env: [{name: A}]}]}}}}`,
	}, {
		name: "sidecars are copied and sized", kind: kubeflow,
		policy: `{sidecars: [{name: log*, requests: {cpu: 50m}}, {name: gke-gcsfuse-sidecar, requests: {memory: 1Gi}, limits: {memory: 2Gi}}]}`,
		spec:   `{executor: {annotations: {gpuslice.dev/gpu: "0.5", gke-gcsfuse/volumes: "true"}, sidecars: [{name: logger, image: i}]}}`,
		want: `{executor: {annotations: {gpuslice.dev/gpu: "0.5", gke-gcsfuse/volumes: "true"}, sidecars: [{name: logger, image: i}], template: {
			metadata: {annotations: {gke-gcsfuse/memory-request: 1Gi, gke-gcsfuse/memory-limit: 2Gi}},
			spec: {containers: [{name: spark-kubernetes-executor}, {name: logger, image: i, resources: {requests: {cpu: 50m}}}], ` + placed + `}}}}`,
	}, {
		name: "a policy selects by the labels that the pods will have", kind: kubeflow,
		policy: `{selector: {matchLabels: {spark-role: executor, a: b, sparkoperator.k8s.io/app-name: app}}, share: {default: {memory: 4Gi}}}`,
		spec:   `{executor: {labels: {a: b}, ` + oneGPU + `}}`,
		want: `{executor: {labels: {a: b}, ` + oneGPU + `, template: {metadata: {annotations: {gpuslice.dev/memory: 4Gi}},
			spec: {containers: [{name: spark-kubernetes-executor, ` + gpuLimit + `}], ` + placed + `}}}}`,
	}, {
		name: "a template file is not hidden", policy: halves, kind: kubeflow,
		spec:     `{sparkConf: {` + file + `}, executor: {gpu: {name: nvidia.com/gpu, quantity: 2}, tolerations: [{key: own}]}}`,
		want:     `{sparkConf: {` + file + `}, executor: {gpu: {name: nvidia.com/gpu, quantity: 2}, tolerations: [{key: own}], annotations: {gpuslice.dev/gpu: "0.5", gpuslice.dev/cards: "2"}}}`,
		warnings: []string{"spec.executor gets its tolerations only if the operator's webhook is on", "the operator ignores"},
	}, {
		name: "Spark 2 takes no template", policy: "{}", kind: kubeflow,
		spec:     `{sparkVersion: 2.4.8, executor: {` + oneGPU + `}}`,
		want:     `{sparkVersion: 2.4.8, executor: {` + oneGPU + `}}`,
		warnings: []string{"gets its gpu only if the operator's webhook is on, as a template needs a sparkVersion of 3"},
	}, {
		name: "an old CRD takes no template", policy: halves, kind: strings.Replace(kubeflow, "sparkoperator.k8s.io", "old.example.com", 1),
		spec:     `{executor: {` + oneGPU + `, env: [{name: A}]}}`,
		want:     `{executor: {` + oneGPU + `, env: [{name: A}], ` + halfCard + `}}`,
		warnings: []string{"gets its env only if the operator's webhook is on, as its CRD is too old"},
	}, {
		name: "Apache's kind gets a template", policy: halves, kind: apache,
		spec: `{sparkConf: {` + confGPU + `}}`,
		want: `{sparkConf: {` + confGPU + `}, executorSpec: {podTemplateSpec: {metadata: {annotations: {gpuslice.dev/gpu: "0.5"}},
			spec: {containers: [{name: spark-kubernetes-executor}], ` + placed + `}}}}`,
	}, {
		name: "Apache's kind with a template file gets its share by configuration", policy: halves, kind: apache,
		spec: `{sparkConf: {` + file + `, ` + confGPU + `}}`,
		want: `{sparkConf: {` + file + `, ` + confGPU + `, spark.kubernetes.executor.annotation.gpuslice.dev/gpu: "0.5"}}`,
	}} {
		t.Run(tc.name, func(t *testing.T) {
			untab := strings.NewReplacer("\t", " ")
			stored, response := submit(t, tc.policy, manifest(t, tc.kind+tc.spec), nil)
			expectMessages(t, refusals(response), nil)
			expectSame(t, "spec", manifest(t, untab.Replace(tc.want)), nestedMap(stored, "spec"))
			expectMessages(t, response.Warnings, tc.warnings)
			if _, again := submit(t, tc.policy, stored, nil); len(again.Patch) > 0 {
				t.Errorf("a second pass changed %v", again.Patch)
			}
		})
	}
}

func TestATemplateIsAddedOnlyWhereTheOperatorAcceptsOne(t *testing.T) {
	for version, accepted := range map[string]bool{
		"3.0.0": true, "3": true, "v3.5": true, "4.1.2": true, "3.5.1-amzn-0": true, "3.0.0+build": true,
		"": false, "3.5.1.1": false, "3.0.0-amzn-0": false, "3.5-amzn": false, "03.5.1": false, "3.x": false, "2.4.8": false,
	} {
		stored := admitted(t, "{}", manifest(t, kubeflow+`{sparkVersion: "`+version+`", executor: {`+halfCard+`}}`), nil)
		if added := nestedMap(stored, "spec", "executor", "template") != nil; added != accepted {
			t.Errorf("for the version %q, a template was added: %t", version, added)
		}
	}
}

func TestAReplacedBatchSchedulerIsWarnedOf(t *testing.T) {
	_, response := submit(t, "{placement: {replaceSchedulers: [volcano]}}", manifest(t, kubeflow+`{batchScheduler: volcano, executor: {`+halfCard+`}}`), nil)
	expectMessages(t, response.Warnings, []string{"outside the gang and the queue"})
}

func refusals(response admit.Response) []string {
	var texts []string
	for _, refusal := range response.Refusals {
		texts = append(texts, refusal.Error())
	}
	return texts
}

func TestRefusalsNameTheUsersField(t *testing.T) {
	for spec, want := range map[string]string{
		`{executor: {annotations: {gpuslice.dev/gpu: "1.5"}}}`:                                      "spec.executor.annotations[gpuslice.dev/gpu]: Invalid",
		`{executor: {annotations: {gpuslice.dev/gpu: 0.5}}}`:                                        "a string, in quotes",
		`{sparkConf: {spark.kubernetes.driver.annotation.gpuslice.dev/memory: "8192"}}`:             "spec.sparkConf[spark.kubernetes.driver.annotation.gpuslice.dev/memory]",
		`{sparkConf: {spark.executor.resource.gpu.amount: "0.5"}}`:                                  "spec.sparkConf[spark.executor.resource.gpu.amount]",
		`{executor: {annotations: {gpuslice.dev/gpu: "0.9"}}}`:                                      "spec.executor.annotations[gpuslice.dev/gpu]",
		`{executor: {gpu: {name: "", quantity: 1}}}`:                                                "spec.executor.gpu.name: Required",
		`{executor: {gpu: {name: gpu, quantity: 1}}}`:                                               "spec.executor.gpu.name: Invalid",
		`{executor: {gpu: {name: nvidia.com/gpu, quantity: -1}}}`:                                   "spec.executor.gpu.quantity",
		`{executor: {gpu: {name: nvidia.com/gpu, quantity: 0.5}}}`:                                  "spec.executor.gpu.quantity",
		`{executor: {gpu: {name: gpuslice.dev/gpu, quantity: 1}}}`:                                  "spec.executor.gpu: Invalid",
		`{batchScheduler: volcano, executor: {` + halfCard + `}}`:                                   "spec.batchScheduler",
		`{executor: {schedulerName: mine, ` + halfCard + `}}`:                                       "spec.executor.schedulerName",
		`{sparkConf: {spark.kubernetes.scheduler.name: mine}, executor: {` + halfCard + `}}`:        "spec.sparkConf[spark.kubernetes.scheduler.name]",
		`{executor: {` + halfCard + `, template: {spec: {nodeName: a}}}}`:                           "spec.executor.template.spec.nodeName",
		`{executor: {template: {spec: {containers: 3}}}}`:                                           "spec.executor.template.spec.containers",
		`{executor: {template: {spec: {containers: [null]}}}}`:                                      "spec.executor.template.spec.containers[0]",
		`{executor: {sidecars: [{name: log, resources: {limits: {cpu: "9"}}}]}}`:                    "spec.executor.sidecars[0].resources.limits[cpu]",
		`{executor: {` + oneGPU + `, env: [{name: A, value: ` + strings.Repeat("a", 1<<17) + `}]}}`: "128 KiB",
	} {
		t.Run(want, func(t *testing.T) {
			_, response := submit(t, `{share: {max: {compute: 50}}, sidecars: [{name: log, max: {cpu: "1"}}]}`, manifest(t, kubeflow+spec), nil)
			expectMessages(t, refusals(response), []string{want})
		})
	}
}

func TestWhatWillNotApplyIsWarnedOf(t *testing.T) {
	for spec, want := range map[string]string{
		`{executor: {gpu: {name: nvidia.com/gpu, quantity: 0}}}`:                                        "spec.executor.gpu.quantity is 0",
		`{executor: {annotations: {gpuslice.dev/gpus: "0.5"}}}`:                                         "executor: annotation gpuslice.dev/gpus means nothing",
		`{sparkConf: {spark.executor.resource.gpu.amount: "1"}}`:                                        "no vendor",
		`{executor: {` + halfCard + `, memoryLimit: 1g, volumeMounts: [{name: a}]}}`:                    "spec.executor gets its memoryLimit, volumeMounts only if",
		`{executor: {` + halfCard + `, sidecars: [{name: a, volumeMounts: [{name: v}]}]}}`:              "spec.executor gets its sidecars only if",
		`{executor: {` + halfCard + `, ` + requiring(onHost) + `, template: {spec: {affinity: {}}}}}`:   "spec.executor.affinity replaces the template's",
		`{executor: {` + halfCard + `, sidecars: [{name: spark-kubernetes-executor, image: another}]}}`: "has the name of another container",
		"{}\nmetadata: {" + halfCard + "}":                                                              "move it to spec.executor.annotations",
	} {
		t.Run(want, func(t *testing.T) {
			opening := kubeflow
			if strings.Contains(spec, "\nmetadata") {
				opening = strings.Replace(kubeflow, "metadata: {name: app}\n", "", 1)
			}
			_, response := submit(t, "{}", manifest(t, opening+spec), nil)
			expectMessages(t, append(response.Warnings, refusals(response)...), []string{want})
		})
	}
}
