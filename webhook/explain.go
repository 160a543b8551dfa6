package webhook

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"
	"unicode"

	jsonpatch "github.com/evanphx/json-patch/v5"
	"golang.org/x/text/unicode/norm"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/gpuslice/gpuslice/webhook/internal/admit"
	"github.com/gpuslice/gpuslice/webhook/internal/manifest"
	"github.com/gpuslice/gpuslice/webhook/internal/mutate"
)

// File holds manifests, in YAML or JSON.
type File struct {
	// Name starts each message about the file.
	Name    string
	Content io.Reader
}

// Explanation is what admission would do with one object.
type Explanation struct {
	// Object names it for people, as in "Deployment web".
	Object string
	// Before and After are JSON. For a Deployment, a Job or the like they are the
	// pod that it would get. After is nil if there are Refusals. Both are nil for a GPUPolicy.
	Before, After []byte
	// Warnings and Refusals each start with a file and a line.
	Warnings, Refusals []string
}

// Explain runs admission on the objects of the files, under the GPUPolicies, the LimitRanges and
// the WebhookConfiguration among them. Objects that name no namespace are in the
// given one; if that is empty too, they are taken to be in that of the others.
// An error means that the input could not be read.
func Explain(namespace string, files ...File) ([]Explanation, error) {
	in := input{configuration: defaultConfiguration()}
	for _, file := range files {
		objects, err := manifest.Read(file.Name, file.Content)
		if err != nil {
			return nil, err
		}
		for _, object := range objects {
			object.Namespace = cmp.Or(object.Namespace, namespace)
			if err := in.add(object); err != nil {
				return nil, err
			}
		}
	}
	if len(in.objects)+len(in.policies) == 0 && in.configuredBy == nil {
		return nil, errors.New("there is no object in the input: give a file that holds a manifest")
	}
	kinds := in.configuration.kinds()
	var explanations []Explanation
	for _, object := range in.objects {
		explanation, err := in.explain(object, kinds)
		if err != nil {
			return nil, err
		}
		explanations = append(explanations, explanation)
	}
	return append(in.explainPolicies(), explanations...), nil
}

func (in *input) explain(object *manifest.Object, kinds map[schema.GroupKind]admit.Kind) (Explanation, error) {
	e := newExplainer(object)
	e.Before, e.After = object.JSON, object.JSON
	kind, known := kinds[object.GroupVersionKind().GroupKind()]
	if !known || kind == (admit.Queued{}) {
		e.warnOfUnknownKind(kinds)
	}
	if !known {
		return e.Explanation, nil
	}
	if err := object.Check(); err != nil {
		return Explanation{}, err
	}
	if slices.Contains(in.configuration.ExcludedNamespaces, object.Namespace) {
		e.warn("metadata.namespace", fmt.Sprintf("gpuslice leaves the namespace %s alone", object.Namespace))
		return e.Explanation, nil
	}
	policies, err := in.policiesOf(object)
	if err != nil {
		return Explanation{}, err
	}
	request := admit.Request{Object: object.JSON, Policies: policies, LimitRanges: in.limitRangesOf(object), HandOver: in.configuration.HandOver}
	if err := e.admit(kind, request); err != nil {
		return Explanation{}, object.Locate(err)
	}
	workload, isWorkload := kind.(admit.Workload)
	if !isWorkload || e.After == nil {
		return e.Explanation, nil
	}
	if request.Object, err = podOf(workload, object); err != nil {
		return Explanation{}, err
	}
	e.Before = request.Object
	// The template's warnings stand for the pod's, which here lacks the owner that its controller would give it.
	warnings := e.Warnings
	err = e.admit(admit.Pod{}, request)
	e.Warnings = warnings
	return e.Explanation, err
}

// jsonKey matches a key that could be a resource's or an annotation's.
var jsonKey = regexp.MustCompile(`"([\w./-]{3,317})"\s*:`)

// warnOfUnknownKind warns of an object that is passed through although its author may expect a result.
func (e *explainer) warnOfUnknownKind(kinds map[schema.GroupKind]admit.Kind) {
	object, group := e.object, e.object.GroupVersionKind().Group
	// Pasted text can hold full-width letters or a trailing full stop.
	meant := strings.TrimFunc(norm.NFKC.String(object.Kind), func(r rune) bool { return unicode.IsPunct(r) || unicode.IsSpace(r) })
	if strings.HasSuffix(strings.ToLower(meant), "list") && group == "" {
		e.warn("kind", "it was passed through with all that it holds: a list has the kind List, and its objects under items")
		return
	}
	for name := range kinds {
		if strings.EqualFold(name.Kind, meant) && (name.Kind != object.Kind || !strings.Contains(object.APIVersion, "/")) {
			e.warn("kind", fmt.Sprintf("it was passed through, as its apiVersion and kind are not those of a %s", name.Kind))
			return
		}
	}
	if strings.TrimPrefix(object.Kind, "Scheduled") == "SparkApplication" {
		e.warn("apiVersion", fmt.Sprintf("it was passed through, as spark.groups does not list %.100s: "+
			"add it to the chart's values, and give explain the WebhookConfiguration", group))
		return
	}
	if group == policyKind.Group || group == "" && object.Kind != "ReplicationController" && object.Kind != "PodTemplate" {
		return
	}
	for _, match := range jsonKey.FindAllSubmatch(object.JSON, -1) {
		if key := string(match[1]); mutate.AsksForGPU(key) {
			e.warn("kind", fmt.Sprintf("it names %s, and was passed through: any pods of its kind are admitted only when they are created, so explain one of those", key))
			return
		}
	}
}

// podOf returns the pod that a workload's controller would submit.
func podOf(kind admit.Workload, object *manifest.Object) ([]byte, error) {
	template, err := kind.Template(object.JSON)
	if err != nil || !bytes.HasPrefix(template, []byte("{")) {
		return nil, object.Errorf("spec", "the %s has no pod template: add one", object.Kind)
	}
	if object.Name == "" {
		return nil, object.Errorf("metadata", "the %s has no name: add metadata.name", object.Kind)
	}
	identity, err := json.Marshal(metav1.PartialObjectMetadata{
		TypeMeta:   metav1.TypeMeta{APIVersion: "v1", Kind: "Pod"},
		ObjectMeta: metav1.ObjectMeta{GenerateName: strings.TrimSuffix(object.Name, "-") + "-", Namespace: object.Namespace},
	})
	if err != nil {
		return nil, err
	}
	return jsonpatch.MergePatch(template, identity)
}

type explainer struct {
	Explanation
	object *manifest.Object
}

func newExplainer(object *manifest.Object) *explainer {
	return &explainer{object: object, Explanation: Explanation{Object: mutate.Printable(strings.TrimSpace(fmt.Sprintf("%.100s %.253s", object.Kind, object.Name)))}}
}

// admit takes the object through mutation and then validation, as an API server would.
func (e *explainer) admit(kind admit.Kind, request admit.Request) error {
	for _, decide := range []phase{admit.Kind.Mutate, admit.Kind.Validate} {
		response, err := decide(kind, request)
		if err != nil {
			return err
		}
		for _, warning := range response.Warnings {
			e.warn("", warning)
		}
		if e.refuse(response.Refusals); len(e.Refusals) > 0 {
			e.After = nil
			return nil
		}
		if request.Object, err = response.Apply(request.Object); err != nil {
			return err
		}
	}
	e.After = request.Object
	return nil
}

func (e *explainer) warn(path, text string) {
	if warning := fmt.Sprintf("%s: %s: %s", e.object.Position(path), e.Object, mutate.Printable(text)); !slices.Contains(e.Warnings, warning) {
		e.Warnings = append(e.Warnings, warning)
	}
}

func (e *explainer) refuse(refusals field.ErrorList) {
	for _, refusal := range refusals {
		e.Refusals = append(e.Refusals, fmt.Sprintf("%s: %s is refused: %s", e.object.Position(refusal.Field), e.Object, mutate.Printable(refusal.Error())))
	}
}
