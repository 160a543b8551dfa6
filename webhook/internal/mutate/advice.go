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

// Misplaced returns the keys that would ask for a share, were they among a pod's annotations.
func Misplaced(labelsOrAnnotations map[string]string) []string {
	return slices.DeleteFunc(slices.Clone(requestAnnotations), func(key string) bool {
		_, found := labelsOrAnnotations[key]
		return !found
	})
}

// advise warns of what is allowed, but will not do what its author expects.
func (e *editor) advise() {
	for _, key := range e.keysWhere(e.isUnknown) {
		e.warn("annotation %s means nothing to gpuslice: a share is asked for with %s", key, share.GPUAnnotation)
	}
	for _, key := range Misplaced(e.pod.Labels) {
		e.warn("%s is a label here, and has no effect: make it an annotation", key)
	}
	if e.Limits == nil {
		e.adviseWithoutShare()
		return
	}
	if _, named := e.pod.Annotations[share.ContainerAnnotation]; named && !slices.ContainsFunc(e.containers, func(c *container) bool { return c.annotated }) {
		e.warn("annotation %s has no effect, as no annotation asks for a share", share.ContainerAnnotation)
	}
	for _, c := range e.containers {
		if s := c.SecurityContext; s != nil && s.Privileged != nil && *s.Privileged {
			e.warn("container %s is privileged, so it can open every card of its node", c.Name)
		}
		if c.ask.Cards > 0 && c.ask.MemoryFraction != percent(100) {
			e.adviseVLLM(c)
		}
	}
}

func (e *editor) isUnknown(key string) bool {
	if name, exact := strings.CutPrefix(key, exactPrefix); exact {
		return e.byName[name] == nil
	}
	return strings.HasPrefix(key, domain) && !slices.Contains(requestAnnotations, key) && !isRecord(key) &&
		key != share.ChangesAnnotation && key != share.WokenAnnotation
}

func (e *editor) adviseWithoutShare() {
	if !slices.ContainsFunc(e.containers, func(c *container) bool { return c.annotated }) {
		for _, key := range Misplaced(e.pod.Annotations) {
			e.warn("annotation %s has no effect, as the pod has no share", key)
		}
	}
	if source := cmp.Or(e.policy.MaxCards.Source, e.policy.MaxMemoryMiB.Source, e.policy.MaxCompute.Source, e.policy.MaxPart.Source); e.GPU && source != "" {
		e.warn("the pod takes whole cards from NVIDIA's device plugin, to which share.max of %s does not apply", source)
	}
}

// adviseVLLM warns where vLLM would take a part of the card's total that is more than the share.
func (e *editor) adviseVLLM(c *container) {
	line := strings.Join(slices.Concat(c.Command, c.Args), " ")
	const fix = "write --gpu-memory-utilization=$(" + memoryFractionEnv + ")"
	if !strings.Contains(line, "utilization") {
		if strings.Contains(c.Image, "vllm") || strings.Contains(line, "vllm") {
			e.warn("container %s has %s, and vLLM takes 90%% of the card by default: %s", c.Name, c.ask.Share, fix)
		}
		return
	}
	match := vLLMFlag.FindStringSubmatch(line)
	if match == nil {
		return
	}
	const parts = 1_000_000
	// A share in MiB has no fraction to compare with until the card is known.
	if taken, err := strconv.ParseFloat(match[1], 64); err == nil && taken*parts > float64(c.ask.MemoryFraction.Of(parts))+0.5 {
		e.warn("container %s has %s, and vLLM would take %s of the whole card: %s", c.Name, c.ask.Share, match[1], fix)
	}
}
