package admit

import (
	"reflect"

	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/webhook/internal/policy"
)

// GPUPolicy refuses an invalid policy. It checks what the CRD's own rules cannot.
type GPUPolicy struct{ checkOnly }

// Validate lets an update through that leaves the spec alone.
func (GPUPolicy) Validate(request Request) (Response, error) {
	object, err := decode[v1alpha1.GPUPolicy](request.Object)
	if err != nil {
		return Response{}, err
	}
	if request.OldObject != nil {
		if old, err := decode[v1alpha1.GPUPolicy](request.OldObject); err != nil || reflect.DeepEqual(old.Spec, object.Spec) {
			return Response{}, err
		}
	}
	return Response{Refusals: policy.Compile(object).Refusals()}, nil
}
