package webhook

import (
	corev1 "k8s.io/api/core/v1"

	"github.com/gpuslice/gpuslice/webhook/internal/mutate"
)

// TranslatesResource reports whether a resource is another system's, which admission removes from a pod that it translates.
func TranslatesResource(name corev1.ResourceName) bool { return mutate.IsDialectResource(name) }
