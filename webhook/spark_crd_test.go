package webhook

import (
	"context"
	"encoding/json"
	"errors"
	"strings"
	"testing"
	"time"

	admissionv1 "k8s.io/api/admission/v1"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/yaml"
)

const sparkCRD = "sparkapplications.sparkoperator.k8s.io"

// crdReader serves crd under the name sparkCRD, or fails with err.
type crdReader struct {
	client.Reader
	crd *apiextensionsv1.CustomResourceDefinition
	err error
}

func (r crdReader) Get(_ context.Context, key client.ObjectKey, into client.Object, _ ...client.GetOption) error {
	if key.Name != sparkCRD {
		return errors.New("not found")
	}
	r.crd.DeepCopyInto(into.(*apiextensionsv1.CustomResourceDefinition))
	return r.err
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
	crds := sparkCRDCache{entries: map[string]crdEntry{}}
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
		crds.reader = crdReader{crd: crdWithSpec(t, step.roles), err: step.err}
		if step.expired {
			crds.entries[sparkCRD] = crdEntry{prunesTemplates: crds.entries[sparkCRD].prunesTemplates, readAt: time.Now().Add(-crdMaxAge)}
		}
		if got := crds.prunesTemplates(t.Context(), sparkCRD); got != step.want {
			t.Errorf("%s: got %t, want %t", step.name, got, step.want)
		}
	}
}

func TestARoleGetsATemplateUnlessItsCRDWouldPruneIt(t *testing.T) {
	var request admissionv1.AdmissionReview
	must(0, json.Unmarshal(review(`{apiVersion: sparkoperator.k8s.io/v1beta2, kind: SparkApplication, metadata: {name: pi},
		spec: {executor: {annotations: {gpuslice.dev/gpu: "0.5"}}}}`), &request))
	request.Request.Resource = metav1.GroupVersionResource{Group: "sparkoperator.k8s.io", Version: "v1beta2", Resource: "sparkapplications"}
	for roles, want := range map[string]bool{currentRoles: true, oldRoles: false} {
		a := newAdmitter(defaultConfiguration())
		a.sparkCRDs.reader = crdReader{crd: crdWithSpec(t, roles)}
		answer := a.respond("/mutate", must(json.Marshal(request)))
		if !answer.Allowed || strings.Contains(string(answer.Patch), `"/spec/executor/template"`) != want {
			t.Errorf("%s: got %v, with the patch %s", roles, answer.Result, answer.Patch)
		}
	}
}
