package mutate

import (
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/webhook/internal/policy"
)

// cardAnnotations say which cards will do. They have no part in a share's size.
var cardAnnotations = []string{
	share.ModelsAnnotation, share.ExcludeModelsAnnotation, share.PreferModelsAnnotation,
	share.SameCardAnnotation, share.CardAntiAffinityAnnotation,
}

// ChoosesCards reports whether an annotation says which cards will do, and nothing of a share's size.
func ChoosesCards(key string) bool { return slices.Contains(cardAnnotations, key) }

// chooseCards adds to the Limits which cards the pod and its policy accept and prefer.
func (m *mutator) chooseCards() {
	m.translateModels()
	m.translateSameCard()
	l := m.Limits
	l.Models, l.Ceiling.Models = m.models(share.ModelsAnnotation), m.policy.Models.Value
	l.ExcludeModels, l.Ceiling.ExcludeModels = m.models(share.ExcludeModelsAnnotation), m.policy.ExcludeModels.Value
	l.PreferModels = m.models(share.PreferModelsAnnotation)
	m.warnOfContraryModels()
	for _, model := range m.policy.PreferModels.Value {
		if !slices.Contains(l.PreferModels, model) {
			l.PreferModels = append(l.PreferModels, model)
		}
	}
	l.SameCard, l.CardAntiAffinity = m.sameCard(), m.cardAntiAffinity()
}

// models reads an annotation that lists card models.
func (m *mutator) models(key string) []string {
	text, found := m.pod.Annotations[key]
	if !found {
		return nil
	}
	const most = 32
	models := strings.SplitN(text, ",", most+1)
	for i, model := range models {
		models[i] = strings.TrimSpace(model)
	}
	if len(models) > most || slices.ContainsFunc(models, func(model string) bool { return !policy.IsModel(model) }) {
		m.refuse(m.annotationPath(key), text, `write 1 to %d models with commas between them, such as "A10,T4"`, most)
		return nil
	}
	for _, model := range models {
		if fix := policy.ModelOperator(model); fix != "" {
			m.refuse(m.annotationPath(key), model, "%s", fix)
		} else if strings.ContainsAny(model, "*?") {
			m.warn("%s takes no wildcard: %s matches only a card whose name has these whole words", key, model)
		}
	}
	return models
}

// warnOfContraryModels warns where the pod asks for models that another list rules out.
func (m *mutator) warnOfContraryModels() {
	l, allowed := m.Limits, m.policy.Models
	if len(l.Models) > 0 && !slices.ContainsFunc(l.Models, func(model string) bool { return overlaps(allowed.Value, model) }) {
		m.warn("%s asks for %s, but %s allows only %s: the pod waits for a card that is both",
			share.ModelsAnnotation, strings.Join(l.Models, ","), allowed.Source, strings.Join(allowed.Value, ","))
	}
	excluder := share.ExcludeModelsAnnotation
	if len(l.Ceiling.ExcludeModels) > 0 {
		excluder += " and placement.excludeModels of " + m.policy.ExcludeModels.Source
	}
	for _, accepted := range [][]string{l.Models, allowed.Value} {
		if len(accepted) > 0 && !slices.ContainsFunc(accepted, func(model string) bool { return !l.ExcludesModel(model) }) {
			m.warn("the pod can use only %s, and all of that is excluded, so it waits for good: see %s", strings.Join(accepted, ","), excluder)
		}
	}
	for _, model := range l.PreferModels {
		if l.ExcludesModel(model) || !overlaps(l.Models, model) || !overlaps(allowed.Value, model) {
			m.warn("%s lists %s, which the pod's other models or its policy rule out", share.PreferModelsAnnotation, model)
		}
	}
}

// overlaps reports whether the model is one of the accepted, or a wider name for one.
func overlaps(accepted []string, model string) bool {
	return share.MatchesModel(accepted, model) ||
		slices.ContainsFunc(accepted, func(other string) bool { return share.MatchesModel([]string{model}, other) })
}

func (m *mutator) sameCard() bool {
	text, found := m.pod.Annotations[share.SameCardAnnotation]
	if !found || text == "false" {
		return false
	}
	at := m.annotationPath(share.SameCardAnnotation)
	if text != "true" {
		m.refuse(at, text, `write "true" or "false"`)
		return false
	}
	// What does not fit on a card larger than any fits on none.
	const hugeMiB = 1 << 30
	var together share.Allocation
	for _, c := range m.Limits.Containers {
		if c.Cards > 1 {
			m.refuse(at, text, "container %s asks for %d cards, and this puts all shares on one: remove it, or ask for one card", c.Name, c.Cards)
		}
		own := share.ContainerAllocation{Name: c.Name}
		own.Add(c.Share, "", hugeMiB)
		together.Containers = append(together.Containers, own)
	}
	if use := together.Booked(&m.pod.Spec)[""]; use.MemoryMiB > hugeMiB || use.ComputeMilli > share.WholeCompute {
		m.refuse(at, text, "together the containers' shares are more than one card: remove it, or ask for less")
	}
	return true
}

func (m *mutator) cardAntiAffinity() share.AntiAffinity {
	text, found := m.pod.Annotations[share.CardAntiAffinityAnnotation]
	switch rule := share.AntiAffinity(text); {
	case !found:
	case rule != share.AntiAffinityRequired && rule != share.AntiAffinityPreferred:
		m.refuse(m.annotationPath(share.CardAntiAffinityAnnotation), text, "write %s or %s", share.AntiAffinityRequired, share.AntiAffinityPreferred)
	default:
		// A template's pods get their controller when they are made.
		if m.root == nil && metav1.GetControllerOfNoCopy(m.pod) == nil {
			m.warn("%s keeps the pods of one controller apart, and has no effect on this pod, which has none", share.CardAntiAffinityAnnotation)
		}
		return rule
	}
	return ""
}
