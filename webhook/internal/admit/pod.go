package admit

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/gpuslice/gpuslice/webhook/internal/mutate"
)

// Pod admits pods. Only a create and a new ephemeral container are looked at:
// changing a pod on any other update would make that update fail.
type Pod struct{}

// Mutate applies the pod rules.
func (Pod) Mutate(request Request) (Verdict, error) {
	pod, result, err := applyRules(request)
	if err != nil {
		return Verdict{}, err
	}
	verdict := Verdict{Warnings: result.Warnings, Refusals: result.Refusals}
	if result.Pod != nil {
		verdict.Patch = mutate.Patch(request.Object, pod, result.Pod)
	}
	return verdict, nil
}

// Validate refuses a pod that the rules would still change. The mutating entry
// fails open and has no last word, so this is what makes the rules hold.
func (Pod) Validate(request Request) (Verdict, error) {
	_, result, err := applyRules(request)
	if err != nil || len(result.Refusals) > 0 {
		return Verdict{Refusals: result.Refusals}, err
	}
	missing := slices.IndexFunc(result.Changes, func(c mutate.Change) bool { return !c.Minor })
	if missing < 0 {
		return Verdict{}, nil
	}
	return Verdict{Refusals: field.ErrorList{field.Forbidden(field.NewPath("spec"), fmt.Sprintf(
		"the pod lacks this change: %s. gpuslice's mutating webhook did not answer, a policy has just changed, "+
			"or a later webhook undid the change: try again", result.Changes[missing]))}}, nil
}

func applyRules(request Request) (*corev1.Pod, mutate.Result, error) {
	if request.OldObject != nil && request.Subresource != "ephemeralcontainers" {
		return nil, mutate.Result{}, nil
	}
	pod, err := decode[corev1.Pod](request.Object)
	if err != nil {
		return nil, mutate.Result{}, err
	}
	if request.OldObject == nil {
		return pod, mutate.Pod(pod, nil, request.Policies.For(pod.Labels), request.HandOver), nil
	}
	old, err := decode[corev1.Pod](request.OldObject)
	if err != nil {
		return nil, mutate.Result{}, err
	}
	return pod, mutate.EphemeralContainers(pod, old), nil
}
