package doctor

import (
	"fmt"

	apivalidation "k8s.io/apimachinery/pkg/api/validation"

	"github.com/gpuslice/gpuslice/api/share"
)

// checkRecords finds the pods whose annotations leave no room for the record of their cards, or hold one that cannot be read.
func checkRecords(c state, found *findings) {
	for i := range c.Pods {
		pod := &c.Pods[i]
		name, bound := fmt.Sprintf("pod %s/%s", pod.Namespace, pod.Name), pod.Spec.NodeName != ""
		limits, _ := share.LimitsOf(pod.Annotations)
		switch _, err := share.AllocationOf(pod.Annotations); {
		case bound && err != nil:
			found.fault(fmt.Sprintf("the allocation of %s cannot be read, so node %s takes no new share: %v", name, pod.Spec.NodeName, err), "delete the pod")
		case limits == nil:
		case bound && apivalidation.ValidateAnnotationsSize(pod.Annotations) != nil:
			found.fault("the annotations of "+name+" are larger than Kubernetes allows, so its status cannot be written", "remove some of its own annotations")
		case !bound && limits.ExcessAnnotationBytes(pod.Annotations) > 0:
			found.fault("the annotations of "+name+" leave no room for the record of its cards, so it is not placed",
				fmt.Sprintf("remove %d bytes of them", limits.ExcessAnnotationBytes(pod.Annotations)))
		}
	}
}
