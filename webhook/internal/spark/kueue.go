package spark

import (
	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/webhook/internal/mutate"
)

// warnOfKueue warns of a share that is not in the role's gpu block, which is all that Kueue counts of its GPU.
func (r *role) warnOfKueue() {
	gpu := r.fields.GPU
	counted := gpu != nil && (gpu.Name == share.ResourceCompute || gpu.Name == share.ResourceMemory)
	if r.app.kind.kubeflow && !counted && r.share().Cards > 0 && nestedMap(r.app.metadata, "labels")[mutate.QueueLabel] != nil {
		r.app.warnf("Kueue will miscount the share of %s: ask for it only in %s, as in {name: %s, quantity: 25} for a quarter of a card",
			r.path, r.path.Child(gpuField), share.ResourceCompute)
	}
}
