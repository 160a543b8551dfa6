package admit

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/webhook/internal/mutate"
)

// maxQueuedWarnings bounds the warnings about one object.
const maxQueuedWarnings = 20

// Queued is a custom kind that Kueue can manage. Its operator may read the resources
// in its templates, so those are not changed, and the user is told what to write.
type Queued struct{ checkOnly }

// Validate warns of each share that Kueue would miscount.
func (Queued) Validate(request Request) (Response, error) {
	object, err := decode[struct {
		Kind     string            `json:"kind"`
		Metadata metav1.ObjectMeta `json:"metadata"`
		Spec     any               `json:"spec"`
	}](request.Object)
	if err != nil || !isQueued(&object.Metadata) {
		return Response{}, err
	}
	var warnings []string
	if object.Kind == "TrainJob" && namesUncountedShare(object.Spec) {
		warnings = append(warnings, fmt.Sprintf("Kueue counts a share only if it is asked for as %s or %s in spec.trainer.resourcesPerNode.limits, and in no other way",
			share.ResourceCompute, share.ResourceMemory))
	}
	eachTemplate(object.Spec, field.NewPath("spec"), func(template *corev1.Pod, root *field.Path) {
		if len(warnings) < maxQueuedWarnings {
			warnings = append(warnings, mutate.KueueWarnings(template, root, request.PolicyFor(template.Labels))...)
		}
	})
	return Response{Warnings: warnings[:min(len(warnings), maxQueuedWarnings)]}, nil
}

// namesUncountedShare is for a kind whose template is in another object, so that its pods cannot be foreseen.
func namesUncountedShare(spec any) bool {
	text, _ := json.Marshal(spec) // It was JSON.
	has := func(key string) bool { return bytes.Contains(text, []byte(`"`+key+`":`)) }
	return has(share.GPUAnnotation) || has(string(share.ResourceNVIDIA)) && bytes.Contains(text, []byte(`"gpuslice.dev/`))
}

// eachTemplate visits all that has the shape of a pod template within a JSON value, in a fixed order.
func eachTemplate(value any, path *field.Path, visit func(*corev1.Pod, *field.Path)) {
	switch value := value.(type) {
	case []any:
		for i, item := range value {
			eachTemplate(item, path.Index(i), visit)
		}
	case map[string]any:
		if spec, _ := value["spec"].(map[string]any); spec["containers"] != nil {
			text, _ := json.Marshal(value) // It was JSON.
			if t, err := decode[looseTemplate](text); err == nil {
				visit(&corev1.Pod{ObjectMeta: t.Metadata, Spec: corev1.PodSpec{InitContainers: t.Spec.InitContainers.parse(), Containers: t.Spec.Containers.parse()}}, path)
			}
			return
		}
		for _, key := range slices.Sorted(maps.Keys(value)) {
			eachTemplate(value[key], path.Child(key), visit)
		}
	}
}

// looseTemplate is the part of a template that holds shares. Its quantities are read as
// text, since no API server has parsed them, and Go's decoder hangs on some.
type looseTemplate struct {
	Metadata metav1.ObjectMeta `json:"metadata"`
	Spec     struct {
		InitContainers looseContainers `json:"initContainers"`
		Containers     looseContainers `json:"containers"`
	} `json:"spec"`
}

type looseContainers []struct {
	Name      string `json:"name"`
	Resources struct {
		Limits   looseResources `json:"limits"`
		Requests looseResources `json:"requests"`
	} `json:"resources"`
}

func (list looseContainers) parse() (containers []corev1.Container) {
	for _, c := range list {
		resources := corev1.ResourceRequirements{Limits: c.Resources.Limits.parse(), Requests: c.Resources.Requests.parse()}
		containers = append(containers, corev1.Container{Name: c.Name, Resources: resources})
	}
	return containers
}

type looseResources map[corev1.ResourceName]v1alpha1.Amount

// parse leaves out what is no quantity, for which the pods will be refused.
func (amounts looseResources) parse() corev1.ResourceList {
	list := corev1.ResourceList{}
	for name, amount := range amounts {
		if quantity, err := share.ParseQuantity(string(amount)); err == nil {
			list[name] = quantity
		}
	}
	return list
}
