package share

import apivalidation "k8s.io/apimachinery/pkg/api/validation"

// ReservedAnnotationBytes returns the most that the extender adds to the annotations of a pod with these limits.
func (l Limits) ReservedAnnotationBytes() int {
	size := 256
	for _, c := range l.Containers {
		size += 512 + 256*c.Cards
	}
	return size
}

// ExcessAnnotationBytes returns by how much the annotations of an unbound pod are too large to take the
// extender's, or 0. The API server stores a Binding of any size, and then refuses every later write to the pod.
func (l Limits) ExcessAnnotationBytes(annotations map[string]string) int {
	size := l.ReservedAnnotationBytes()
	for key, value := range annotations {
		if key != WokenAnnotation {
			size += len(key) + len(value)
		}
	}
	return max(size-apivalidation.TotalAnnotationSizeLimitB, 0)
}
