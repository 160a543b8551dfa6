package mutate

import (
	"cmp"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/gpuslice/gpuslice/api/share"
)

var (
	// requestAnnotations lists the annotations of our domain that users write.
	requestAnnotations = []string{
		share.GPUAnnotation, string(share.ResourceMemory), string(share.ResourceCompute), string(share.ResourceCards),
		share.ContainerAnnotation, share.ModelsAnnotation,
	}

	vLLMFlag = regexp.MustCompile(`--gpu[-_]memory[-_]utilization[=\s]+["']?(\S*?)["']?(\s|$)`)
)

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
		return
	}
	if _, named := m.pod.Annotations[share.ContainerAnnotation]; named && !m.anyAnnotated() {
		m.warn("annotation %s has no effect, as no annotation asks for a share", share.ContainerAnnotation)
	}
	for _, c := range m.containers {
		if s := c.SecurityContext; s != nil && s.Privileged != nil && *s.Privileged {
			m.warn("container %s is privileged, so it can open every card of its node", c.Name)
		}
		if c.requested.Cards > 0 && c.requested.MemoryFraction != percent(100) {
			m.warnOfVLLM(c)
		}
	}
}

func (m *mutator) isUnknown(key string) bool {
	if name, exact := strings.CutPrefix(key, exactPrefix); exact {
		return m.byName[name] == nil
	}
	return strings.HasPrefix(key, domain) && !slices.Contains(requestAnnotations, key) && !isRecord(key) &&
		key != share.ChangesAnnotation && key != share.WokenAnnotation
}

func (m *mutator) warnWithoutShare() {
	if !m.anyAnnotated() {
		for _, key := range ShareKeys(m.pod.Annotations) {
			m.warn("annotation %s has no effect, as the pod has no share", key)
		}
	}
	if source := cmp.Or(m.policy.MaxCards.Source, m.policy.MaxMemoryMiB.Source, m.policy.MaxCompute.Source, m.policy.MaxFraction.Source); m.GPU && source != "" {
		m.warn("the pod takes whole cards from NVIDIA's device plugin, to which share.max of %s does not apply", source)
	}
}

// warnOfVLLM warns if vLLM, which sizes itself by the whole card, would take more than the share.
func (m *mutator) warnOfVLLM(c *container) {
	line := strings.Join(slices.Concat(c.Command, c.Args), " ")
	const fix = "write --gpu-memory-utilization=$(" + memoryFractionEnv + ")"
	if !strings.Contains(line, "utilization") {
		if strings.Contains(c.Image, "vllm") || strings.Contains(line, "vllm") {
			m.warn("container %s has %s, and vLLM takes 90%% of the card by default: %s", c.Name, c.requested.Share, fix)
		}
		return
	}
	match := vLLMFlag.FindStringSubmatch(line)
	if match == nil {
		return
	}
	const parts = 1_000_000
	// A share in MiB has no fraction to compare with until the card is known.
	if taken, err := strconv.ParseFloat(match[1], 64); err == nil && taken*parts > float64(c.requested.MemoryFraction.Of(parts))+0.5 {
		m.warn("container %s has %s, and vLLM would take %s of the whole card: %s", c.Name, c.requested.Share, match[1], fix)
	}
}
