package admission

import (
	"context"
	"errors"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpuslice/gpuslice/e2e/internal/harness"
)

// workloads returns one of each kind, named as the pod and with it as the template. None makes a pod.
func workloads(pod *corev1.Pod) map[string]client.Object {
	meta := metav1.ObjectMeta{Namespace: pod.Namespace, Name: pod.Name}
	selector := &metav1.LabelSelector{MatchLabels: map[string]string{"app": pod.Name}}
	template := corev1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: selector.MatchLabels, Annotations: pod.Annotations}, Spec: pod.Spec}
	job := batchv1.JobSpec{Suspend: new(true), Template: *template.DeepCopy()}
	template.Spec.RestartPolicy = corev1.RestartPolicyAlways
	none := new(int32(0))
	kinds := map[string]client.Object{
		"Deployment":  &appsv1.Deployment{ObjectMeta: meta, Spec: appsv1.DeploymentSpec{Replicas: none, Selector: selector, Template: template}},
		"StatefulSet": &appsv1.StatefulSet{ObjectMeta: meta, Spec: appsv1.StatefulSetSpec{Replicas: none, Selector: selector, Template: template}},
		"ReplicaSet":  &appsv1.ReplicaSet{ObjectMeta: meta, Spec: appsv1.ReplicaSetSpec{Replicas: none, Selector: selector, Template: template}},
		"DaemonSet":   &appsv1.DaemonSet{ObjectMeta: meta, Spec: appsv1.DaemonSetSpec{Selector: selector, Template: template}},
		"Job":         &batchv1.Job{ObjectMeta: meta, Spec: job},
		"CronJob":     &batchv1.CronJob{ObjectMeta: meta, Spec: batchv1.CronJobSpec{Schedule: "@yearly", Suspend: new(true), JobTemplate: batchv1.JobTemplateSpec{Spec: job}}},
	}
	for kind, object := range kinds {
		kinds[kind] = object.DeepCopyObject().(client.Object)
	}
	return kinds
}

func TestAWorkloadGetsItsPodsWarningsAtApply(t *testing.T) {
	t.Parallel()
	namespace := harness.Namespace(t)
	for kind, object := range workloads(harness.Pod(namespace, "bad", "1.5")) {
		expectError(t, kind, harness.Cluster.Client.Create(t.Context(), object), "template.metadata.annotations[gpuslice.dev/gpu]")
	}
	for kind, object := range workloads(harness.Pod(namespace, "vllm", "30%", "--gpu-memory-utilization", "0.95")) {
		c, warnings := clientWithWarnings(t)
		harness.Must(t, c.Create(t.Context(), object, client.DryRunAll))
		if !strings.Contains(warnings.String(), "$(GPUSLICE_MEMORY_FRACTION)") {
			t.Errorf("%s drew the warnings %q", kind, warnings)
		}
	}
}

func TestALaterPolicyBlocksNoScaleOrDelete(t *testing.T) {
	t.Parallel()
	namespace, c := harness.Namespace(t), harness.Cluster.Client
	kinds := workloads(harness.Pod(namespace, "old", "0.5"))
	for _, object := range kinds {
		object.SetFinalizers([]string{"example.com/hold"})
		harness.Create(t, object)
	}
	applyPolicy(t, namespace, "tight", "share: {max: {compute: 10}}")

	const template = `{"template":{"metadata":{"annotations":{"a":"b"}}}}`
	expectError(t, "a new template", c.Patch(t.Context(), kinds["Deployment"], mergePatch(`{"spec":%s}`, template)), "share.max.compute")
	expectError(t, "a new job template", c.Patch(t.Context(), kinds["CronJob"], mergePatch(`{"spec":{"jobTemplate":{"spec":%s}}}`, template)), "share.max.compute")
	for _, kind := range []string{"Deployment", "StatefulSet"} {
		harness.Must(t, c.Patch(t.Context(), kinds[kind], mergePatch(`{"spec":{"replicas":2}}`), client.DryRunAll))
		harness.Exec(t, "kubectl", "scale", kind, "old", "--replicas=3", "--namespace", namespace, "--dry-run=server")
	}
	for _, object := range kinds {
		harness.Must(t, c.Delete(t.Context(), object, client.PropagationPolicy(metav1.DeletePropagationBackground)))
		harness.Must(t, c.Patch(t.Context(), object, mergePatch(`{"metadata":{"finalizers":null}}`)))
	}
}

func TestAGPUManagerReplicaSetKeepsItsMemoryLimit(t *testing.T) {
	t.Parallel()
	namespace := harness.Namespace(t)
	applyPolicy(t, namespace, "migrating", "dialects: [gpu-manager]")
	for _, cores := range []string{"99", "100"} {
		set := workloads(limitedPod(namespace, "cores-"+cores, "tencent.com/vcuda-memory: 32, tencent.com/vcuda-core: "+cores))["ReplicaSet"].(*appsv1.ReplicaSet)
		set.Spec.Replicas = new(int32(1))
		harness.Create(t, set)
		var pods corev1.PodList
		harness.Eventually(t, "the ReplicaSet's pod", func(ctx context.Context) error {
			err := harness.Cluster.Client.List(ctx, &pods, client.InNamespace(namespace), client.MatchingLabels(set.Spec.Selector.MatchLabels))
			if len(pods.Items) == 0 {
				return errors.Join(errors.New("there is none"), err)
			}
			return nil
		})
		expect(t, "share", "8192 MiB and "+cores+"% compute of a card", shareOf(t, &pods.Items[0]))
	}
}

func queued(object client.Object) client.Object {
	object.SetLabels(map[string]string{"kueue.x-k8s.io/queue-name": "team"})
	return object
}

func TestOnlyAQueuedJobIsRewrittenAndTheOthersAreTold(t *testing.T) {
	t.Parallel()
	namespace := harness.Namespace(t)
	const advice = "ask for it only as {gpuslice.dev/compute: 25} in spec.template.spec.containers[0].resources.limits"
	kinds := workloads(harness.Pod(namespace, "queued", "0.25"))
	for kind, told := range map[string]bool{"Job": false, "StatefulSet": true, "Deployment": false} {
		c, warnings := clientWithWarnings(t)
		harness.Must(t, c.Create(t.Context(), queued(kinds[kind])))
		expect(t, kind+" is told", told, strings.Contains(warnings.String(), advice))
	}
	expect(t, "limits", parse[corev1.ResourceList]("{gpuslice.dev/compute: 25}"), kinds["Job"].(*batchv1.Job).Spec.Template.Spec.Containers[0].Resources.Limits)

	late := workloads(harness.Pod(namespace, "late", "0.25"))["Job"].(*batchv1.Job)
	harness.Create(t, late)
	c, warnings := clientWithWarnings(t)
	harness.Must(t, c.Patch(t.Context(), late, mergePatch(`{"metadata":{"labels":{"kueue.x-k8s.io/queue-name":"team"}}}`)))
	expect(t, "a Job that joins a queue later is told", true, strings.Contains(warnings.String(), advice))
	expect(t, "its limits", nil, late.Spec.Template.Spec.Containers[0].Resources.Limits)
}
