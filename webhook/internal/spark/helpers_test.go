package spark

import (
	"strings"
	"testing"

	jsonpatch "github.com/evanphx/json-patch/v5"
	"github.com/google/go-cmp/cmp"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/yaml"

	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/webhook/internal/admit"
	"github.com/gpuslice/gpuslice/webhook/internal/policy"
)

// The openings of manifests, which a spec completes.
const (
	kubeflow  = "apiVersion: sparkoperator.k8s.io/v1beta2\nkind: SparkApplication\nmetadata: {name: app}\nspec: "
	scheduled = "apiVersion: sparkoperator.k8s.io/v1beta2\nkind: ScheduledSparkApplication\nmetadata: {name: app}\nspec: "
	apache    = "apiVersion: spark.apache.org/v1\nkind: SparkApplication\nmetadata: {name: app}\nspec: "

	oneGPU   = "gpu: {name: nvidia.com/gpu, quantity: 1}"
	halfCard = `annotations: {gpuslice.dev/gpu: "0.5"}`

	halves   = `{spark: {driver: {gpu: "0.1"}, executor: {gpu: "0.5"}}}`
	quarters = `{spark: {executor: {gpu: "0.25"}}, placement: {tolerations: [{key: new, operator: Exists}]}}`
)

// testingT is what testing.T and rapid.T have in common.
type testingT interface {
	Helper()
	Fatalf(format string, args ...any)
}

func parse[T any](t testingT, text string) T {
	t.Helper()
	var value T
	if err := yaml.Unmarshal([]byte(text), &value); err != nil {
		t.Fatalf("%v in:\n%s", err, text)
	}
	return value
}

func manifest(t testingT, text string) object {
	t.Helper()
	return clone(parse[object](t, text))
}

func clone(o object) object {
	copied, _ := toUnstructured(o).(object)
	return copied
}

func policies(t testingT, spec string) policy.Set {
	t.Helper()
	p := &v1alpha1.GPUPolicy{Spec: parse[v1alpha1.GPUPolicySpec](t, spec)}
	p.Name = "team"
	return policy.NewSet(policy.Compile(p))
}

func kindOf(app object) admit.Kind {
	header := stringsOf(app)
	return Kinds([]string{"sparkoperator.k8s.io", "old.example.com"})[schema.FromAPIVersionAndKind(header["apiVersion"], header["kind"]).GroupKind()]
}

// submit returns what admission makes of app, as a create if old is nil.
func submit(t testingT, policySpec string, app, old object) (object, admit.Response) {
	t.Helper()
	request := admit.Request{Object: encode(app), Policies: policies(t, policySpec), CRDPrunesTemplates: app["apiVersion"] == "old.example.com/v1beta2"}
	if old != nil {
		request.OldObject = encode(old)
	}
	response, err := kindOf(app).Mutate(request)
	if err != nil {
		t.Fatalf("%v", err)
	}
	if len(response.Patch) == 0 {
		return clone(app), response
	}
	patch, err := jsonpatch.DecodePatch(encode(response.Patch))
	if err != nil {
		t.Fatalf("%v", err)
	}
	patched, err := patch.Apply(request.Object)
	if err != nil {
		t.Fatalf("%v", err)
	}
	stored, err := kind{}.read(patched)
	if err != nil {
		t.Fatalf("%v", err)
	}
	return stored.root, response
}

// admitted is submit for an application that must not be refused.
func admitted(t testingT, policySpec string, app, old object) object {
	t.Helper()
	stored, response := submit(t, policySpec, app, old)
	if len(response.Refusals) > 0 {
		t.Fatalf("refused: %v", response.Refusals)
	}
	return stored
}

func expectSame(t testingT, what string, want, got object) {
	t.Helper()
	if diff := cmp.Diff(normalize(want), normalize(got)); diff != "" {
		t.Fatalf("%s (-want +got):\n%s", what, diff)
	}
}

// expectMessages checks that each message holds its counterpart in want.
func expectMessages(t *testing.T, got, want []string) {
	t.Helper()
	if len(got) != len(want) {
		t.Fatalf("got %q, want messages with %q", got, want)
	}
	for i := range want {
		if !strings.Contains(got[i], want[i]) {
			t.Errorf("got %q, want a message with %q", got[i], want[i])
		}
	}
}
