package mutate

import (
	"errors"
	"slices"
	"strings"

	"github.com/gpuslice/gpuslice/api/share"
)

const (
	kaiFraction  = "gpu-fraction"
	kaiMemory    = "gpu-memory"
	kaiCards     = "gpu-fraction-num-devices"
	kaiContainer = "gpu-fraction-container-name"

	// kaiPrefix, a container's name and one of the suffixes make a key.
	kaiPrefix        = "nvidia.com/container."
	kaiRequestSuffix = ".gpu-memory.request"
	kaiLimitSuffix   = ".gpu-memory.limit"
	kaiModeSuffix    = ".gpu-compute.mode"
)

func isKAIAnnotation(key string) bool {
	_, perContainer := kaiContainerOf(key)
	return perContainer || key == kaiFraction || key == kaiMemory || key == kaiCards || key == kaiContainer
}

// kaiContainerOf returns the container that an annotation's key names.
func kaiContainerOf(key string) (string, bool) {
	if rest, found := strings.CutPrefix(key, kaiPrefix); found {
		for _, suffix := range []string{kaiRequestSuffix, kaiLimitSuffix, kaiModeSuffix} {
			if name, found := strings.CutSuffix(rest, suffix); found {
				return name, true
			}
		}
	}
	return "", false
}

// prepareKAI finds KAI's default container, and refuses annotations that fromKAI would find no container for.
func (m *mutator) prepareKAI() {
	for _, c := range slices.Backward(m.containers[len(m.pod.Spec.InitContainers):]) {
		if m.kaiDefault == nil || !isKnownSidecar(c.Name) {
			m.kaiDefault = c
		}
	}
	asked := false
	for _, key := range m.keysWhere(isKAIAnnotation) {
		name, perContainer := kaiContainerOf(key)
		switch {
		case key == kaiContainer:
			m.named(m.pod.Annotations[key], key)
		case strings.HasSuffix(key, kaiModeSuffix):
			m.ignore("annotation " + key)
		case perContainer:
			m.named(name, key)
			asked = true
		case key != kaiCards:
			asked = true
		}
	}
	if cards, found := m.pod.Annotations[kaiCards]; found && !asked {
		m.refuse(m.annotationPath(kaiCards), cards, "this counts the cards of a share: add %s or %s", kaiFraction, kaiMemory)
	}
}

// fromKAI reads shares of memory, each per card. KAI reserves no compute.
func fromKAI(m *mutator, c *container, nvidia cardCount) requestedShare {
	sources := []requestedShare{m.kaiQuantity(c)}
	name, named := m.pod.Annotations[kaiContainer]
	if named && name == c.Name || !named && c == m.kaiDefault {
		sources = append(sources, m.kaiFraction(), m.kaiMemory())
	}
	var a requestedShare
	for _, other := range sources {
		if other.isSet() && a.isSet() {
			m.refuse(other.at, other.String(), "KAI takes only one of this and %s: remove one", a.at)
		} else if other.isSet() {
			a = other
		}
	}
	if !a.isSet() {
		return requestedShare{}
	}
	if text, found := m.pod.Annotations[kaiCards]; found {
		cards := m.parseNumber(text, m.annotationPath(kaiCards), share.MaxCards, "cards")
		if a.Cards = int(cards.value); a.Cards == 0 {
			m.refuse(m.annotationPath(kaiCards), text, "write at least 1")
		}
	}
	if nvidia.cards > 0 {
		m.refuse(nvidia.at, nvidia.text, "KAI takes only one of this and %s: remove one", a.at)
	}
	return a
}

func (m *mutator) kaiFraction() requestedShare {
	text, found := m.pod.Annotations[kaiFraction]
	if !found {
		return requestedShare{}
	}
	at := m.annotationPath(kaiFraction)
	s, err := share.Request{GPU: text}.Share()
	if err != nil || s.Cards != 1 || s.MemoryFraction == percent(100) {
		m.refuse(at, text, `write a number from 0.01 to under 1, such as "0.5"`)
	}
	return requestedShare{Share: share.Share{Cards: 1, MemoryFraction: s.MemoryFraction}, at: at}
}

func (m *mutator) kaiMemory() requestedShare {
	text, found := m.pod.Annotations[kaiMemory]
	if !found {
		return requestedShare{}
	}
	at := m.annotationPath(kaiMemory)
	memory := m.parseNumber(text, at, largestCardMiB, "MiB")
	if memory.value == 0 {
		m.refuse(at, text, "write at least 1, in MiB")
	}
	return requestedShare{Share: share.Share{Cards: 1, MemoryMiB: memory.value}, at: at}
}

// kaiQuantity reads a container's memory request and limit, and takes the limit. KAI takes the request, which can overbook a card.
func (m *mutator) kaiQuantity(c *container) requestedShare {
	read := func(key string) requestedShare {
		text, found := m.pod.Annotations[key]
		if !found {
			return requestedShare{}
		}
		s, err := share.Request{Memory: text}.Share()
		if invalid, ok := errors.AsType[*share.RequestError](err); ok {
			m.refuse(m.annotationPath(key), text, "%s", invalid.Fix)
		} else if s.Cards == 0 {
			m.refuse(m.annotationPath(key), text, "write a size, such as 8Gi")
		}
		return requestedShare{Share: s, at: m.annotationPath(key)}
	}
	request, limit := read(kaiPrefix+c.Name+kaiRequestSuffix), read(kaiPrefix+c.Name+kaiLimitSuffix)
	switch {
	case !limit.isSet():
		return request
	case request.MemoryMiB > limit.MemoryMiB:
		m.refuse(request.at, request.String(), "write at most the limit, which is %d MiB", limit.MemoryMiB)
	case request.isSet() && request.MemoryMiB < limit.MemoryMiB:
		m.warn("container %s books its limit of %d MiB, where KAI books its request: gpuslice never overbooks a card", c.Name, limit.MemoryMiB)
	}
	return limit
}
