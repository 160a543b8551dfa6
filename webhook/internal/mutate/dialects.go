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
	// scheduler gives way to our profile.
	scheduler string
	// resources and annotations are read by translate, and then removed.
	resources   []corev1.ResourceName
	annotations func(key string) bool
	// translate returns the zero ask for a container that says nothing in the dialect.
	translate func(e *editor, c *container, nvidia count) ask
	// countsWholeCards is true if nvidia.com/gpu alone is the system's own to serve.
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

func (d *dialect) cause(e *editor) string {
	return "dialect " + string(d.name) + " of " + e.policy.Dialects.Source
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

func (d *dialect) annotationsOf(e *editor) []string {
	if d.annotations == nil {
		return nil
	}
	return e.keysWhere(d.annotations)
}

// readDialects turns on those that policy lists, and warns of any other that the pod speaks.
func (e *editor) readDialects() {
	for _, d := range dialects {
		if slices.Contains(e.policy.Dialects.Value, d.name) {
			e.dialects = append(e.dialects, d)
			continue
		}
		words := d.annotationsOf(e)
		for _, c := range e.containers {
			if name := d.resourceOf(c); name != "" {
				words = append(words, string(name))
			}
		}
		if len(words) > 0 {
			e.warn("%s was not translated, as no GPUPolicy for this pod lists the dialect %s", words[0], d.name)
		}
	}
	if slices.Contains(e.policy.Dialects.Value, v1alpha1.DialectKAI) {
		e.checkKAI()
	}
}

// untranslated returns a dialect that the container speaks and policy does not list.
func (e *editor) untranslated(c *container) *dialect {
	for _, d := range dialects {
		if d.resourceOf(c) != "" && !slices.Contains(e.dialects, d) {
			return d
		}
	}
	return nil
}

func (e *editor) refuseUntranslated() {
	for _, c := range e.containers {
		if d := e.untranslated(c); d != nil {
			name := d.resourceOf(c)
			e.refuse(e.resourcePath(c, name), e.amount(c, name),
				"the pod has a share, and no node offers both shares and this resource: remove it, or list the dialect %s in a GPUPolicy", d.name)
		}
	}
}

func (e *editor) translate(c *container, nvidia count) []ask {
	var asks []ask
	for _, d := range e.dialects {
		if a := d.translate(e, c, nvidia); a.at != nil {
			a.cause = d.cause(e)
			asks = append(asks, a)
		}
	}
	return asks
}

// translateCount reads nvidia.com/gpu alone as whole cards, where a dialect does.
func (e *editor) translateCount(nvidia count) ask {
	for _, d := range e.dialects {
		if d.countsWholeCards {
			return ask{Share: share.Share{Cards: nvidia.cards, MemoryFraction: percent(100), Compute: percent(100)}, cause: d.cause(e), at: nvidia.at}
		}
	}
	return ask{}
}

// removeTranslated removes what was read, which no node of ours offers and the
// other system must not act on.
func (e *editor) removeTranslated() {
	for _, d := range e.dialects {
		for _, c := range e.containers {
			for _, name := range d.resources {
				e.removeResource(c, name, d.cause(e))
			}
		}
		for _, key := range d.annotationsOf(e) {
			e.change(d.cause(e), "removed annotation %s=%s", key, e.pod.Annotations[key])
			delete(e.pod.Annotations, key)
		}
	}
}

// translateAnnotations carries over, or warns of, the rest of what a share pod says in a dialect.
func (e *editor) translateAnnotations() {
	for _, d := range e.dialects {
		if models := strings.Trim(e.pod.Annotations[d.models], ", "); d.models != "" && models != "" {
			if ours, found := e.pod.Annotations[share.ModelsAnnotation]; !found {
				e.setAnnotation(share.ModelsAnnotation, models, d.cause(e))
				e.warn("%s now matches whole words: A10 no longer takes an A100", d.models)
			} else if ours != models {
				e.warn("annotation %s is ignored, as %s is set", d.models, share.ModelsAnnotation)
			}
		}
		for _, key := range d.spread {
			if value, found := e.pod.Annotations[key]; found && value != "spread" && value != "binpack" {
				e.ignore("annotation " + key + "=" + value)
			}
		}
		for _, key := range e.keysWhere(func(key string) bool { return slices.Contains(d.ignoredAnnotations, key) }) {
			e.ignore("annotation " + key)
		}
		for _, key := range d.ignoredLabels {
			if _, found := e.pod.Labels[key]; found {
				e.ignore("label " + key)
			}
		}
		for _, c := range e.containers {
			for _, v := range c.Env {
				if slices.Contains(d.ignoredEnv, v.Name) {
					e.ignore("variable " + v.Name)
				}
			}
		}
	}
}

func (e *editor) ignore(what string) {
	e.warn("%s has no equivalent in gpuslice, and is ignored", what)
}
