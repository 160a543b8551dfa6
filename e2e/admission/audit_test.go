package admission

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuslice/gpuslice/e2e/internal/harness"
)

func TestATenantReadsWhatADryRunWouldDoToItsControllersPods(t *testing.T) {
	t.Parallel()
	harness.Must(t, harness.Cluster.Build(t.Context(), "./cmd/kubectl-gpuslice"))
	namespace := harness.Namespace(t)
	applyPolicy(t, namespace, "migration", "dryRun: true, dialects: [hami], share: {max: {memory: 8Gi}}")
	small := workloads(limitedPod(namespace, "small", "nvidia.com/gpumem: 3000, nvidia.com/priority: 1"))["Deployment"].(*appsv1.Deployment)
	large := workloads(limitedPod(namespace, "large", "nvidia.com/gpumem: 9000"))["Job"].(*batchv1.Job)
	small.Spec.Replicas, large.Spec.Suspend = nil, nil
	harness.Create(t, small, large,
		&rbacv1.RoleBinding{
			ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: "viewer"},
			RoleRef:    rbacv1.RoleRef{Kind: "ClusterRole", Name: "view"},
			Subjects:   []rbacv1.Subject{{Kind: rbacv1.UserKind, Name: "viewer"}},
		})

	harness.Eventually(t, "the audit to show both workloads", func(ctx context.Context) error {
		out, err := harness.Cluster.Exec(ctx, "kubectl-gpuslice", "audit", "--namespace", namespace, "--as", "viewer")
		if exit, ok := errors.AsType[*exec.ExitError](err); !ok || exit.ExitCode() != 1 {
			return errors.Join(fmt.Errorf("want the exit code 1 with %s", out), err)
		}
		for _, part := range []string{
			"deployment/small 0 1 0 0", "job/large 1 0 0 0", "would change: container main: gets 3000 MiB of a card",
			"would warn: resource nvidia.com/priority has no equivalent", "is past share.max.memory (8Gi in total) of GPUPolicy migration",
		} {
			if !strings.Contains(strings.Join(strings.Fields(out), " "), part) {
				return fmt.Errorf("it lacks %q:\n%s", part, out)
			}
		}
		return nil
	})
}
