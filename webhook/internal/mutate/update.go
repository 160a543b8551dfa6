package mutate

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/webhook/internal/policy"
)

// Reapplied lets a pod's own manifest be applied to it again. Such an update puts back what admission
// removed or replaced, and the API server would refuse it for changing the spec.
//
// A field gets its stored value if the rules make that value of the submitted one. So the stored
// pod never changes, and a real edit is left for the API server to answer.
func Reapplied(pod, stored *corev1.Pod, effective *policy.Effective, handOver HandOver) *corev1.Pod {
	restored := pod.DeepCopy()
	m := newMutator(pod, nil, effective.WithoutCeilings(), handOver)
	m.pod.Spec.NodeName = ""
	m.requestLimits()
	if m.applyRules(); len(m.Refusals) > 0 {
		return restored
	}

	for key := range pod.Annotations {
		if value, found := stored.Annotations[key]; found && m.pod.Annotations[key] == value {
			restored.Annotations[key] = value
		}
	}
	spec, admitted := &restored.Spec, &m.pod.Spec
	restoreContainers(spec.InitContainers, admitted.InitContainers, stored.Spec.InitContainers)
	restoreContainers(spec.Containers, admitted.Containers, stored.Spec.Containers)
	restore(&spec.SchedulerName, admitted.SchedulerName, stored.Spec.SchedulerName)
	restore(&spec.Affinity, admitted.Affinity, stored.Spec.Affinity)
	for _, added := range admitted.Tolerations[len(spec.Tolerations):] {
		if slices.ContainsFunc(stored.Spec.Tolerations, func(had corev1.Toleration) bool { return had.MatchToleration(&added) }) {
			spec.Tolerations = append(spec.Tolerations, added)
		}
	}
	return restored
}

// requestLimits is for an update, which may bring a manifest's limit beside the request that admission rounded.
func (m *mutator) requestLimits() {
	for _, c := range m.containers {
		for _, name := range share.ResourceNames() {
			if limit, found := c.Resources.Limits[name]; found {
				setResource(&c.Resources.Requests, name, limit)
			}
		}
	}
}

func restore[T any](submitted *T, admitted, stored T) {
	if equality.Semantic.DeepEqual(admitted, stored) {
		*submitted = stored
	}
}

func restoreContainers(submitted, admitted, stored []corev1.Container) {
	if len(submitted) != len(stored) {
		return
	}
	for i := range submitted {
		restore(&submitted[i].Resources, admitted[i].Resources, stored[i].Resources)
		// kubectl merges variables by name, and may move those that its manifest lacks.
		if slices.Equal(sortedJSON(admitted[i].Env), sortedJSON(stored[i].Env)) {
			submitted[i].Env = stored[i].Env
		}
	}
}

func sortedJSON(env []corev1.EnvVar) []string {
	texts := make([]string, len(env))
	for i, v := range env {
		texts[i] = asJSON(v)
	}
	slices.Sort(texts)
	return texts
}
