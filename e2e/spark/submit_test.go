package spark

import (
	"bytes"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/e2e/internal/harness"
	"github.com/gpuslice/gpuslice/e2e/internal/isolate"
)

func TestPlainSparkSubmitSharesACard(t *testing.T) {
	d := realSpark(t)
	namespace := harness.Namespace(t)
	taintNode(t)
	// The executors' own share outranks the policy's, and the driver asks for no GPU.
	policy := sparkShares("0.1", "0.1")
	policy.Placement.Tolerations = []corev1.Toleration{dedicatedToleration}
	setPolicy(t, namespace, policy)
	testdata := filepath.Join(harness.Cluster.Checkout, "e2e", "spark", "testdata")
	harness.Exec(t, "kubectl", "apply", "--namespace", namespace, "--filename", filepath.Join(testdata, "driver-rbac.yaml"))
	token := harness.Exec(t, "kubectl", "create", "token", "default", "--namespace", namespace)

	j := newJob(d, namespace, "plain")
	maps.Copy(j.Conf, map[string]string{
		"spark.kubernetes.executor.annotation." + share.GPUAnnotation: "0.5",

		"spark.executor.instances":                    "2",
		"spark.executor.resource.gpu.amount":          "1",
		"spark.executor.resource.gpu.vendor":          "nvidia.com",
		"spark.executor.resource.gpu.discoveryScript": "/opt/discover-gpus.sh",
		"spark.task.resource.gpu.amount":              "1",
		"spark.executorEnv.GREETING":                  "hello",

		"spark.kubernetes.namespace":                          namespace,
		"spark.kubernetes.container.image":                    sparkImage,
		"spark.kubernetes.driver.podTemplateFile":             filepath.Join(testdata, "driver-template.yaml"),
		"spark.kubernetes.submission.waitAppCompletion":       "false",
		"spark.kubernetes.authenticate.submission.oauthToken": strings.TrimSpace(token),
		"spark.kubernetes.authenticate.submission.caCertFile": filepath.Join(harness.Cluster.Dir, "apiserver.crt"),
	})
	args := []string{"--master", "k8s://https://" + isolate.NodeIP + ":443", "--deploy-mode", "cluster", "--class", "Job"}
	for key, value := range j.Conf {
		args = append(args, "--conf", key+"="+value)
	}
	submit := harness.Cluster.Command(t.Context(), filepath.Join(d.sparkHome, "bin", "spark-submit"), append(args, "local://"+jobJar, j.Signal)...)
	submit.Env = slices.Concat(submit.Env, d.environment(), []string{"KUBECONFIG=" + filepath.Join(t.TempDir(), "none"), "SPARK_LOCAL_IP=" + isolate.NodeIP, "SPARK_LOCAL_HOSTNAME=" + isolate.NodeIP})
	var output bytes.Buffer
	submit.Stdout, submit.Stderr = &output, &output
	harness.Must(t, harness.Cluster.StartCommand(submit))
	if err := submit.Wait(); err != nil {
		t.Fatalf("spark-submit: %v\n%s", err, &output)
	}

	j.awaitReports(t, "resources: [gpu]; greeting: hello; "+halfCardPool)
	if pod := j.driver; shareOf(&pod) != "no GPU" || pod.Spec.Affinity != nil || pod.Spec.SchedulerName != corev1.DefaultSchedulerName {
		t.Errorf("the driver asked for no GPU, but has %s, %s and %v", shareOf(&pod), pod.Spec.SchedulerName, pod.Spec.Affinity)
	}
	j.finish(t)
}
