package admit

import (
	"reflect"

	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/webhook/internal/policy"
)

// GPUPolicy refuses a policy that would be ignored, where the CRD's own rules cannot tell.
type GPUPolicy struct{ checkOnly }

// Validate lets an update through that leaves the spec alone.
func (GPUPolicy) Validate(request Request) (Verdict, error) {
	object, err := decode[v1alpha1.GPUPolicy](request.Object)
	if err != nil {
		return Verdict{}, err
	}
	if request.OldObject != nil {
		if old, err := decode[v1alpha1.GPUPolicy](request.OldObject); err != nil || reflect.DeepEqual(old.Spec, object.Spec) {
			return Verdict{}, err
		}
	}
	return Verdict{Refusals: policy.Compile(object).Problems()}, nil
}
