package mutate

import (
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/api/v1alpha1"
)

// dialect is how another system's users ask for a share.
type dialect struct {
	name v1alpha1.Dialect
	// scheduler is the system's own, which our profile replaces.
	scheduler string
	// resources and annotations are read by translate, and then removed.
	resources   []corev1.ResourceName
	annotations func(key string) bool
	// translate returns the zero value for a container that does not use the dialect.
	translate func(m *mutator, c *container, nvidia cardCount) requestedShare
	// countsWholeCards is true if the system also serves a plain nvidia.com/gpu, as whole cards.
	countsWholeCards bool
	// memoryFractions is true if a part of the memory can be asked for apart from compute.
	memoryFractions bool
	// models is the annotation that lists card models.
	models string
	// spread lists the annotations in which "spread" picks the spreading profile.
	spread []string
	// These have no equivalent, and draw a warning.
	ignoredAnnotations, ignoredLabels, ignoredEnv []string
}

var dialects = []*dialect{{
	name:             v1alpha1.DialectHAMi,
	scheduler:        "hami-scheduler",
	resources:        []corev1.ResourceName{hamiCards, hamiMemory, hamiPercent, hamiCores, hamiPriority},
	translate:        fromHAMi,
	countsWholeCards: true,
	memoryFractions:  true,
	models:           "nvidia.com/use-gputype",
	spread:           []string{"hami.io/node-scheduler-policy", "hami.io/gpu-scheduler-policy"},
	ignoredAnnotations: []string{
		"nvidia.com/nouse-gputype", "nvidia.com/use-gpuuuid", "nvidia.com/nouse-gpuuuid",
		"nvidia.com/numa-bind", "nvidia.com/vgpu-mode", "hami.io/device-scoring-weights",
	},
	ignoredEnv: []string{"GPU_CORE_UTILIZATION_POLICY", "CUDA_DISABLE_CONTROL"},
}, {
	name:               v1alpha1.DialectGPUManager,
	resources:          []corev1.ResourceName{vcudaCore, vcudaMemory},
	translate:          fromGPUManager,
	ignoredAnnotations: []string{"tencent.com/vcuda-core-limit"},
}, {
	name:      v1alpha1.DialectGPUShare,
	resources: []corev1.ResourceName{aliyunMemory, aliyunCount},
	translate: fromGPUShare,
}, {
	name:               v1alpha1.DialectKAI,
	scheduler:          "kai-scheduler",
	annotations:        isKAIAnnotation,
	translate:          fromKAI,
	memoryFractions:    true,
	ignoredAnnotations: []string{"mps"},
	ignoredLabels:      []string{"kai.scheduler/queue"},
}}

func (d *dialect) cause(m *mutator) string {
	return "dialect " + string(d.name) + " of " + m.policy.Dialects.Source
}

// resourceOf returns one of the dialect's resources that the container has, or "".
func (d *dialect) resourceOf(c *container) corev1.ResourceName {
	for _, name := range d.resources {
		_, limited := c.Resources.Limits[name]
		_, requested := c.Resources.Requests[name]
		if limited || requested {
			return name
		}
	}
	return ""
}

func (d *dialect) annotationsOf(m *mutator) []string {
	return m.keysWhere(func(key string) bool { return d.annotations != nil && d.annotations(key) })
}

// readDialects turns on the dialects that policy lists, and warns of any other that the pod uses.
func (m *mutator) readDialects() {
	for _, d := range dialects {
		if slices.Contains(m.policy.Dialects.Value, d.name) {
			m.dialects = append(m.dialects, d)
			continue
		}
		keys := d.annotationsOf(m)
		for _, c := range m.containers {
			if name := d.resourceOf(c); name != "" {
				keys = append(keys, string(name))
			}
		}
		if len(keys) > 0 {
			m.warn("%s was not translated, as no GPUPolicy for this pod lists the dialect %s", keys[0], d.name)
		}
	}
	if slices.Contains(m.policy.Dialects.Value, v1alpha1.DialectKAI) {
		m.prepareKAI()
	}
}

// untranslated returns a dialect that the container uses and policy does not list.
func (m *mutator) untranslated(c *container) *dialect {
	for _, d := range dialects {
		if d.resourceOf(c) != "" && !slices.Contains(m.dialects, d) {
			return d
		}
	}
	return nil
}

func (m *mutator) refuseUntranslated() {
	for _, c := range m.containers {
		if d := m.untranslated(c); d != nil {
			name := d.resourceOf(c)
			m.refuse(m.resourcePath(c, name), m.amount(c, name),
				"the pod has a share, and no node offers both shares and this resource: remove it, or list the dialect %s in a GPUPolicy", d.name)
		}
	}
}

func (m *mutator) translate(c *container, nvidia cardCount) []requestedShare {
	var sources []requestedShare
	for _, d := range m.dialects {
		if a := d.translate(m, c, nvidia); a.isSet() {
			a.cause = d.cause(m)
			sources = append(sources, a)
		}
	}
	return sources
}

// translateCount reads nvidia.com/gpu alone as whole cards, where a dialect does.
func (m *mutator) translateCount(nvidia cardCount) requestedShare {
	for _, d := range m.dialects {
		if d.countsWholeCards {
			return requestedShare{Share: share.Share{Cards: nvidia.cards, MemoryFraction: percent(100), Compute: percent(100)}, cause: d.cause(m), at: nvidia.at}
		}
	}
	return requestedShare{}
}

// removeTranslated removes the translated resources and annotations. Our nodes do
// not offer those resources, and the other system must not act on the pod too.
func (m *mutator) removeTranslated() {
	for _, d := range m.dialects {
		for _, c := range m.containers {
			for _, name := range d.resources {
				m.removeResource(c, name, d.cause(m))
			}
		}
		for _, key := range d.annotationsOf(m) {
			m.change(d.cause(m), "removed annotation %s=%s", key, m.pod.Annotations[key])
			delete(m.pod.Annotations, key)
		}
	}
}

// translateAnnotations translates a share pod's card models, and warns of the dialect's settings that have no equivalent.
func (m *mutator) translateAnnotations() {
	for _, d := range m.dialects {
		if models := strings.Trim(m.pod.Annotations[d.models], ", "); d.models != "" && models != "" {
			if ours, found := m.pod.Annotations[share.ModelsAnnotation]; !found {
				m.setAnnotation(share.ModelsAnnotation, models, d.cause(m))
				m.warn("%s now matches whole words: A10 no longer takes an A100", d.models)
			} else if ours != models {
				m.warn("annotation %s is ignored, as %s is set", d.models, share.ModelsAnnotation)
			}
		}
		for _, key := range d.spread {
			if value, found := m.pod.Annotations[key]; found && value != "spread" && value != "binpack" {
				m.ignore("annotation " + key + "=" + value)
			}
		}
		for _, key := range m.keysWhere(func(key string) bool { return slices.Contains(d.ignoredAnnotations, key) }) {
			m.ignore("annotation " + key)
		}
		for _, key := range d.ignoredLabels {
			if _, found := m.pod.Labels[key]; found {
				m.ignore("label " + key)
			}
		}
		for _, c := range m.containers {
			for _, v := range c.Env {
				if slices.Contains(d.ignoredEnv, v.Name) {
					m.ignore("variable " + v.Name)
				}
			}
		}
	}
}

func (m *mutator) ignore(what string) {
	m.warn("%s has no equivalent in gpuslice, and is ignored", what)
}
