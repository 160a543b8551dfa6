package admission

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	rbacv1 "k8s.io/api/rbac/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/e2e/internal/harness"
)

func TestABadPolicyIsRefusedAtApply(t *testing.T) {
	t.Parallel()
	namespace := harness.Namespace(t)
	create := func(namespace, spec string) error {
		object := &unstructured.Unstructured{Object: parse[map[string]any](
			"{apiVersion: gpuslice.dev/v1alpha1, kind: GPUPolicy, metadata: {name: p, namespace: " + namespace + "}, spec: {" + spec + "}}")}
		return harness.Cluster.Client.Create(t.Context(), object, client.DryRunAll)
	}
	// The webhook leaves kube-system alone, so only the CRD's own rules speak there.
	for spec, want := range map[string]string{
		"dialects: [volcano]":                                              "Unsupported value",
		"share: {default: {}}":                                             "set either gpu",
		"share: {default: {gpu: 1/4, memory: 1Gi}}":                        "set either gpu",
		`share: {default: {gpu: "1.5"}}`:                                   "a part of a card",
		"share: {max: {memory: 8192}}":                                     "with its unit",
		"share: {max: {cards: 65}}":                                        "up to 64",
		"spark: {driver: {compute: 101}}":                                  "from 1 to 100",
		"placement: {tolerations: [{key: a, operator: Exists, value: b}]}": "takes no value",
		"sidecars: [{name: a}]":                                            "set requests, limits or max",
		"sidecars: [{name: a, max: {memory: 1GB}}]":                        "write a quantity",
	} {
		expectError(t, spec, create(metav1.NamespaceSystem, spec), want)
	}
	expectError(t, "a default past its max", create(namespace, "sidecars: [{name: a, limits: {cpu: 2}, max: {cpu: 1}}]"), "spec.sidecars[0].limits.cpu")
	harness.Must(t, create(namespace, `selector: {matchLabels: {app: notebook}}, priority: 10, dryRun: false, dialects: [hami, gpu-manager, gpushare, kai],
		share: {default: {gpu: "0.25"}, max: {memory: 21474836480, compute: 50, cards: 1, gpu: 1}},
		placement: {profile: gpuslice, replaceSchedulers: ["*user-scheduler"], models: [A10, L4], tolerations: [{key: sku, value: gpu, effect: NoSchedule}], nodeAffinity: {}},
		sidecars: [{name: gke-gcsfuse-sidecar, requests: {cpu: 500m, memory: 1Gi}, limits: {cpu: 4, memory: 8Gi}, max: {cpu: "6", memory: 14Gi, ephemeral-storage: 1G}}],
		enforcement: {memory: Kill, compute: Throttle}, spark: {driver: {gpu: "0.1"}, executor: {memory: 8Gi, compute: 50}}`))
}

// awaitStatus waits for the reason of a policy's Valid condition, and for its overlaps.
func awaitStatus(t *testing.T, p *v1alpha1.GPUPolicy, reason string, overlaps ...v1alpha1.PolicyOverlap) {
	t.Helper()
	harness.Eventually(t, "the status of policy "+p.Name, func(ctx context.Context) error {
		var now v1alpha1.GPUPolicy
		if err := harness.Cluster.Client.Get(ctx, client.ObjectKeyFromObject(p), &now); err != nil {
			return err
		}
		valid := meta.FindStatusCondition(now.Status.Conditions, v1alpha1.GPUPolicyValid)
		if valid == nil || valid.Reason != reason || !cmp.Equal(overlaps, now.Status.Overlaps) {
			return fmt.Errorf("it is %+v", now.Status)
		}
		return nil
	})
}

func TestStatusListsOverlaps(t *testing.T) {
	t.Parallel()
	namespace := harness.Namespace(t)
	all := newPolicy(namespace, "all", "share: {max: {cards: 2}}")
	web := newPolicy(namespace, "web", "selector: {matchLabels: {app: web}}, priority: 5, share: {max: {cards: 1}}")
	batch := newPolicy(namespace, "batch", "selector: {matchLabels: {app: batch}}, dryRun: true")
	harness.Create(t, all, web, batch)
	contested := []string{"spec.share.max.cards"}
	awaitStatus(t, all, "Applied", v1alpha1.PolicyOverlap{Name: "web", Wins: true, Fields: contested}, v1alpha1.PolicyOverlap{Name: "batch"})
	awaitStatus(t, web, "Applied", v1alpha1.PolicyOverlap{Name: "all", Fields: contested})
	table := strings.Fields(harness.Exec(t, "kubectl", "get", "gpupolicy", "web", "--namespace", namespace))
	expect(t, "columns", "NAME PRIORITY DRY-RUN VALID OVERLAPS AGE web 5 false True 1", strings.Join(table[:len(table)-1], " "))

	harness.Must(t, harness.Cluster.Client.Delete(t.Context(), all))
	awaitStatus(t, batch, "DryRun")
}

func TestANamespacesEditorsReadPoliciesButCannotWriteThem(t *testing.T) {
	t.Parallel()
	namespace := harness.Namespace(t)
	p := newPolicy(namespace, "p", "")
	harness.Create(t, p)
	for _, role := range []string{"edit", "admin"} {
		harness.Create(t, &rbacv1.RoleBinding{
			ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: role},
			RoleRef:    rbacv1.RoleRef{Kind: "ClusterRole", Name: role},
			Subjects:   []rbacv1.Subject{{Kind: rbacv1.UserKind, Name: role}},
		})
		config := *harness.Cluster.Config
		config.Impersonate.UserName = role
		c, err := client.New(&config, client.Options{Scheme: harness.Cluster.Client.Scheme(), Mapper: harness.Cluster.Client.RESTMapper()})
		harness.Must(t, err)
		harness.Eventually(t, role+" to read the policy", func(ctx context.Context) error { return c.Get(ctx, client.ObjectKeyFromObject(p), p) })
		expectError(t, "a create", c.Create(t.Context(), newPolicy(namespace, "mine", "")), "forbidden")
		expectError(t, "an update", c.Update(t.Context(), p), "forbidden")
		expectError(t, "a delete", c.Delete(t.Context(), p), "forbidden")
	}
}
