package mutate

import (
	"slices"
	"strings"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/webhook/internal/policy"
)

// requestAnnotations lists the annotations of our domain that users write.
var requestAnnotations = append([]string{
	share.GPUAnnotation, string(share.ResourceMemory), string(share.ResourceCompute), string(share.ResourceCards), share.ContainerAnnotation,
}, cardAnnotations...)

// ShareKeys returns those keys of a map that have a meaning as a pod's share annotations.
func ShareKeys(labelsOrAnnotations map[string]string) []string {
	return slices.DeleteFunc(slices.Clone(requestAnnotations), func(key string) bool {
		_, found := labelsOrAnnotations[key]
		return !found
	})
}

// addWarnings warns of what is allowed, but will not do what its author expects.
func (m *mutator) addWarnings() {
	for _, key := range m.keysWhere(m.isUnknown) {
		m.warn("annotation %s means nothing to gpuslice: a share is asked for with %s", key, share.GPUAnnotation)
	}
	for _, key := range ShareKeys(m.pod.Labels) {
		m.warn("%s is a label here, and has no effect: make it an annotation", key)
	}
	if m.Limits == nil {
		m.warnWithoutShare()
	} else {
		m.warnWithShare()
	}
	m.warnOfUnread()
}

func (m *mutator) warnWithShare() {
	m.warnOfLostPolicies()
	m.warnOfKueue()
	for _, models := range []policy.Setting[[]string]{m.policy.Models, m.policy.ExcludeModels, m.policy.PreferModels} {
		for _, model := range models.Value {
			if fix := policy.ModelOperator(model); fix != "" {
				m.warn("%s lists the model %s, and %s", models.Source, model, fix)
			}
		}
	}
	if _, named := m.pod.Annotations[share.ContainerAnnotation]; named && !m.anyAnnotated() {
		m.warn("annotation %s has no effect, as no annotation asks for a share", share.ContainerAnnotation)
	}
	for _, c := range m.containers {
		if s := c.SecurityContext; s != nil && s.Privileged != nil && *s.Privileged {
			m.warn("container %s is privileged, so it can open every card of its node", c.Name)
		}
		if c.requested.Cards > 0 && c.requested.MemoryFraction != percent(100) {
			m.warnOfServer(c)
		}
	}
}

func (m *mutator) isUnknown(key string) bool {
	if name, exact := strings.CutPrefix(key, exactPrefix); exact {
		return m.byName[name] == nil
	}
	return strings.HasPrefix(key, domain) && !slices.Contains(requestAnnotations, key) && !isRecord(key) &&
		key != share.ChangesAnnotation && key != share.WokenAnnotation && key != share.ResizeAnnotation
}

func (m *mutator) warnWithoutShare() {
	if !m.anyAnnotated() {
		for _, key := range ShareKeys(m.pod.Annotations) {
			m.warn("annotation %s has no effect, as the pod has no share", key)
		}
	}
	if source := m.policy.MaxSource(); m.GPU && source != "" {
		m.warn("the pod takes whole cards from NVIDIA's device plugin, to which share.max of %s does not apply", source)
	}
}
