// Package spark tests gpuslice with kubeflow's real operator and real Spark.
package spark

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"text/template"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/e2e/internal/harness"
	"github.com/gpuslice/gpuslice/e2e/internal/sandbox"
)

// The chart is installed before any of Spark's CRDs exists.
func TestMain(m *testing.M) {
	harness.Main(m, sandbox.Options{}, sandbox.Release{Values: `
webhook: {replicas: 1, timeoutSeconds: 30}
scheduler: {replicas: 1}
spark: {groups: [sparkoperator.k8s.io, sparkoperator.example.com]}
`})
}

// kubectl runs kubectl on a manifest, and returns its output and its warnings.
func kubectl(ctx context.Context, namespace, manifest string, args ...string) (output, warnings string, err error) {
	var stdout, stderr bytes.Buffer
	cmd := harness.Cluster.Command(ctx, "kubectl", append(args, "--namespace", namespace, "--filename", "-")...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader(manifest), &stdout, &stderr
	if err := cmd.Run(); err != nil {
		return "", "", fmt.Errorf("kubectl %s: %w: %s", args[0], err, &stderr)
	}
	return stdout.String(), stderr.String(), nil
}

var installCRDs = sync.OnceValue(func() error {
	chart, err := operatorChart()
	if err != nil {
		return err
	}
	files := []string{"--filename", filepath.Join(chart, "crds"), "--filename", "testdata/crds.yaml"}
	for _, args := range [][]string{{"apply", "--server-side"}, {"wait", "--for=condition=Established", "--timeout=3m"}} {
		if output, err := harness.Cluster.Command(context.Background(), "kubectl", append(args, files...)...).CombinedOutput(); err != nil {
			return fmt.Errorf("installing the CRDs: %w: %s", err, output)
		}
	}
	return nil
})

// sparkNamespace is a namespace in which the kinds of application are known.
func sparkNamespace(t *testing.T) string {
	t.Helper()
	harness.Must(t, installCRDs())
	return harness.Namespace(t)
}

// setPolicy makes spec the namespace's one policy, and waits until the webhook applies it.
func setPolicy(t *testing.T, namespace string, spec v1alpha1.GPUPolicySpec) {
	t.Helper()
	policy := &v1alpha1.GPUPolicy{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: "spark"}}
	harness.Must(t, client.IgnoreNotFound(harness.Cluster.Client.Delete(t.Context(), policy)))
	policy.Spec = spec
	harness.Create(t, policy)

	want, err := share.Request{GPU: string(spec.Spark.Executor.GPU)}.Share()
	harness.Must(t, err)
	harness.Eventually(t, "the policy to apply", func(ctx context.Context) error {
		probe := harness.Pod(namespace, "probe", "")
		probe.Labels["spark-role"] = "executor"
		probe.Spec.Containers[0].Resources.Limits = corev1.ResourceList{share.ResourceNVIDIA: resource.MustParse("1")}
		if err := harness.Cluster.Client.Create(ctx, probe, client.DryRunAll); err != nil {
			return err
		}
		if got := shareOf(probe); got != want.String() {
			return errors.New("an executor gets " + got)
		}
		return nil
	})
}

// sparkShares is a policy with default shares for the two roles.
func sparkShares(driver, executor v1alpha1.Amount) v1alpha1.GPUPolicySpec {
	return v1alpha1.GPUPolicySpec{Spark: v1alpha1.SparkPolicy{
		Driver: &v1alpha1.DefaultShare{GPU: driver}, Executor: &v1alpha1.DefaultShare{GPU: executor},
	}}
}

// shareOf describes the share that an admitted pod's first container has.
func shareOf(pod *corev1.Pod) string {
	limits, err := share.LimitsOf(pod.Annotations)
	switch {
	case err != nil:
		return err.Error()
	case limits == nil:
		return share.Share{}.String()
	}
	return limits.Containers[0].String()
}

// render fills in a template of testdata.
func render[T any](t *testing.T, name string, values T) string {
	t.Helper()
	file, err := template.New(name).Funcs(template.FuncMap{"json": func(value any) (string, error) {
		text, err := json.Marshal(value)
		return string(text), err
	}}).ParseFiles(filepath.Join("testdata", name))
	harness.Must(t, err)
	var text strings.Builder
	harness.Must(t, file.Execute(&text, values))
	return text.String()
}
