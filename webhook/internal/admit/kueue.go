package admit

import (
	"fmt"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/gpuslice/gpuslice/webhook/internal/mutate"
)

// Kueue says what is done about a kind's template, so that Kueue counts what its pods will book.
type Kueue int

const (
	// KueueCountsPods needs nothing done: Kueue counts the admitted pods, or does not know the kind.
	KueueCountsPods Kueue = iota
	// KueueWarn tells the user which spelling Kueue counts.
	KueueWarn
	// KueueRewrite writes that spelling into a new object's template.
	KueueRewrite
)

func isQueued(metadata *metav1.ObjectMeta) bool { return metadata.Labels[mutate.QueueLabel] != "" }

// Mutate writes the shares of a Job that Kueue manages into its template's resources.
func (k Workload) Mutate(request Request) (Response, error) {
	if k.Kueue != KueueRewrite {
		return Response{}, nil
	}
	w, template, root, err := readWorkload(request.Object)
	if err != nil || template == nil || !isQueued(&w.Metadata) {
		return Response{}, err
	}
	var result mutate.Result
	if effective := request.PolicyFor(template.Labels); request.OldObject == nil {
		result = mutate.ForKueue(template, root, effective)
	} else if _, stored, _, err := readWorkload(request.OldObject); err == nil && stored != nil {
		result.Pod = mutate.ReappliedForKueue(template, stored, effective)
	}
	if result.Pod == nil {
		return Response{}, nil
	}
	patch := mutate.Patch(template, result.Pod)
	for i := range patch {
		patch[i].Path = "/spec/template" + patch[i].Path
	}
	return Response{Patch: patch, Warnings: result.Warnings}, nil
}

// checkForKueue tells of the shares that Kueue would miscount. It refuses a new object that missed its rewrite.
func (k Workload) checkForKueue(request Request, w *workload, template *corev1.Pod, root *field.Path) Response {
	if k.Kueue == KueueCountsPods || !isQueued(&w.Metadata) {
		return Response{}
	}
	warnings := mutate.KueueWarnings(template, root, request.PolicyFor(template.Labels))
	if k.Kueue == KueueWarn || request.OldObject != nil || len(warnings) == 0 {
		return Response{Warnings: warnings}
	}
	return Response{Refusals: field.ErrorList{field.Forbidden(root, fmt.Sprintf(
		"%s. Or try again: gpuslice's mutating webhook does this, but did not answer or was undone", warnings[0]))}}
}
