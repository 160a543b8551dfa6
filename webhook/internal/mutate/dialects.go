package mutate

import (
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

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
	// sameCard is true if the system puts all of a pod's containers on one card.
	sameCard bool
	// models and excludeModels are the annotations that list the card models to use and to avoid.
	models, excludeModels string
	// nodePolicy and cardPolicy are the annotations that choose between "binpack" and "spread", at each level.
	nodePolicy, cardPolicy string
}

var dialects = []*dialect{{
	name:             v1alpha1.DialectHAMi,
	scheduler:        "hami-scheduler",
	resources:        []corev1.ResourceName{hamiCards, hamiMemory, hamiPercent, hamiCores, hamiPriority},
	translate:        fromHAMi,
	countsWholeCards: true,
	memoryFractions:  true,
	models:           "nvidia.com/use-gputype",
	excludeModels:    "nvidia.com/nouse-gputype",
	nodePolicy:       "hami.io/node-scheduler-policy",
	cardPolicy:       "hami.io/gpu-scheduler-policy",
}, {
	name:      v1alpha1.DialectGPUManager,
	resources: []corev1.ResourceName{vcudaCore, vcudaMemory},
	translate: fromGPUManager,
}, {
	name:      v1alpha1.DialectGPUShare,
	resources: []corev1.ResourceName{aliyunMemory, aliyunCount},
	translate: fromGPUShare,
	sameCard:  true,
}, {
	name:            v1alpha1.DialectKAI,
	scheduler:       "kai-scheduler",
	annotations:     isKAIAnnotation,
	translate:       fromKAI,
	memoryFractions: true,
}}

func (d *dialect) cause(m *mutator) string {
	return "dialect " + string(d.name) + " of " + m.policy.Dialects.Source
}

// readsSetting reports whether the dialect translates this annotation of a share pod.
func (d *dialect) readsSetting(key string) bool {
	return key != "" && (key == d.models || key == d.excludeModels || key == d.nodePolicy || key == d.cardPolicy)
}

// spreads reports whether the pod asks the dialect's scheduler to spread it, at either level.
func (d *dialect) spreads(pod *corev1.Pod) bool {
	return d.nodePolicy != "" && (pod.Annotations[d.nodePolicy] == "spread" || pod.Annotations[d.cardPolicy] == "spread")
}

// dialectOfResource returns the dialect that reads a resource, or nil.
func dialectOfResource(name corev1.ResourceName) *dialect {
	for _, d := range dialects {
		if slices.Contains(d.resources, name) {
			return d
		}
	}
	return nil
}

// IsDialectResource reports whether a dialect reads the resource.
func IsDialectResource(name corev1.ResourceName) bool { return dialectOfResource(name) != nil }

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
			m.warnUntranslated(keys[0], d)
		}
	}
	if slices.Contains(m.policy.Dialects.Value, v1alpha1.DialectKAI) {
		m.prepareKAI()
	}
}

func (m *mutator) warnUntranslated(key string, d *dialect) {
	m.warn("%s was not translated, as no GPUPolicy for this pod lists the dialect %s", key, d.name)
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

// translateModels translates a share pod's card models.
func (m *mutator) translateModels() {
	for _, d := range m.dialects {
		m.translateModelList(d, d.models, share.ModelsAnnotation, "takes")
		m.translateModelList(d, d.excludeModels, share.ExcludeModelsAnnotation, "excludes")
	}
}

func (m *mutator) translateModelList(d *dialect, from, to, verb string) {
	// The dialect skips an empty item, which gpuslice refuses.
	models := strings.Join(slices.DeleteFunc(strings.Split(m.pod.Annotations[from], ","), func(model string) bool { return strings.TrimSpace(model) == "" }), ",")
	if from == "" || models == "" {
		return
	}
	if ours, found := m.pod.Annotations[to]; !found {
		m.setAnnotation(to, models, d.cause(m))
		m.warn("%s now matches whole words: A10 no longer %s an A100", from, verb)
	} else if ours != models {
		m.warn("annotation %s is ignored, as %s is set", from, to)
	}
}

// translateSameCard keeps a pod's shares on one card if they all come from a dialect whose system does.
func (m *mutator) translateSameCard() {
	if len(m.Limits.Containers) < 2 || metav1.HasAnnotation(m.pod.ObjectMeta, share.SameCardAnnotation) {
		return
	}
	for _, d := range m.dialects {
		fromElsewhere := func(c *container) bool { return c.requested.Cards > 0 && c.requested.cause != d.cause(m) }
		if d.sameCard && !slices.ContainsFunc(m.containers, fromElsewhere) {
			m.setAnnotation(share.SameCardAnnotation, "true", d.cause(m))
		}
	}
}

// warnOfLostPolicies names each level at which the pod's profile does not do what its dialect was told. A profile packs or spreads at both.
func (m *mutator) warnOfLostPolicies() {
	profile, does := m.pod.Spec.SchedulerName, "binpack"
	if profile == share.ProfileSpread {
		does = "spread"
	}
	for _, d := range m.dialects {
		if d.nodePolicy == "" {
			continue
		}
		for _, key := range []string{d.nodePolicy, d.cardPolicy} {
			switch value, found := m.pod.Annotations[key]; {
			case !found && key == d.nodePolicy && does == "spread" && d.spreads(m.pod):
				m.warn("the profile %s spreads over nodes as well as cards, where %s is binpack by default", profile, key)
			case !found || value == does:
			case value == "binpack" || value == "spread":
				m.warn("annotation %s=%s is lost: the pod gets the profile %s, which uses %s for nodes and cards alike", key, value, profile, does)
			default:
				m.ignore("annotation " + key + "=" + value)
			}
		}
	}
}

func (m *mutator) ignore(what string) {
	m.warn("%s has no equivalent in gpuslice, and is ignored", what)
}
