package webhook

import (
	"errors"
	"strings"
	"testing"
	"time"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"sigs.k8s.io/yaml"
)

func TestExplainRewritesEachKindOfSparkApplication(t *testing.T) {
	const settings = `
{apiVersion: gpuslice.dev/v1alpha1, kind: WebhookConfiguration, spark: {groups: [sparkoperator.k8s.io, spark.example.com]}}
---
{apiVersion: gpuslice.dev/v1alpha1, kind: GPUPolicy, metadata: {name: p}, spec: {spark: {executor: {gpu: "1/3"}}}}
---
metadata: {name: app}
`
	const roles = "{executor: {gpu: {name: nvidia.com/gpu, quantity: 1}}}"
	for _, application := range []string{
		"apiVersion: sparkoperator.k8s.io/v1beta2\nkind: SparkApplication\nspec: " + roles,
		"apiVersion: spark.example.com/v1beta2\nkind: ScheduledSparkApplication\nspec: {template: " + roles + "}",
		"apiVersion: spark.apache.org/v1\nkind: SparkApplication\n" +
			"spec: {executorSpec: {podTemplateSpec: {spec: {containers: [{name: a, resources: {limits: {nvidia.com/gpu: 1}}}]}}}}",
	} {
		explanations, err := Explain("", File{Name: "app.yaml", Content: strings.NewReader("---" + settings + application)})
		if err != nil {
			t.Fatal(err)
		}
		if got := explanations[len(explanations)-1]; !strings.Contains(string(got.After), `"gpuslice.dev/gpu":"1/3"`) {
			t.Errorf("%s\nbecame %s, with %v", application, got.After, got.Refusals)
		}
	}
}

func crdWithSpec(t *testing.T, properties string) *apiextensionsv1.CustomResourceDefinition {
	t.Helper()
	crd := &apiextensionsv1.CustomResourceDefinition{}
	text := "{spec: {versions: [{storage: false}, {storage: true, schema: {openAPIV3Schema: {properties: {spec: {properties: " + properties + "}}}}}]}}"
	if err := yaml.Unmarshal([]byte(text), crd); err != nil {
		t.Fatal(err)
	}
	return crd
}

const (
	oldRoles     = "{executor: {properties: {gpu: {}}}}"
	currentRoles = "{executor: {properties: {gpu: {}, template: {}}}}"
)

func TestCRDWithoutRoleTemplatesIsRecognised(t *testing.T) {
	for properties, want := range map[string]bool{
		oldRoles:     true,
		currentRoles: false,
		"{template: {properties: " + oldRoles + "}}":               true,
		"{template: {properties: " + currentRoles + "}}":           false,
		"{executor: {x-kubernetes-preserve-unknown-fields: true}}": false,
	} {
		if got := lacksRoleTemplate(crdWithSpec(t, properties)); got != want {
			t.Errorf("%s: got %t, want %t", properties, got, want)
		}
	}
}

func TestUpgradedCRDIsNoticedAndAnUnreadableOneKeepsItsAnswer(t *testing.T) {
	crds := newSparkCRDs(t.Context(), nil)
	for _, step := range []struct {
		name, roles   string
		err           error
		expired, want bool
	}{
		{name: "first", roles: oldRoles, want: true},
		{name: "upgraded, but still cached", roles: currentRoles, want: true},
		{name: "unreadable", roles: currentRoles, err: errors.New("timeout"), expired: true, want: true},
		{name: "upgraded", roles: currentRoles, expired: true, want: false},
	} {
		crds.read = func(string) (*apiextensionsv1.CustomResourceDefinition, error) {
			return crdWithSpec(t, step.roles), step.err
		}
		if step.expired {
			crds.known["crd"] = crdReading{outdated: crds.known["crd"].outdated, at: time.Now().Add(-crdMaxAge)}
		}
		if got := crds.outdated("crd"); got != step.want {
			t.Errorf("%s: got %t, want %t", step.name, got, step.want)
		}
	}
}
