package mutate

import (
	"errors"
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

// checkKAI refuses annotations that fromKAI would find no container for.
func (e *editor) checkKAI() {
	asked := false
	for _, key := range e.keysWhere(isKAIAnnotation) {
		name, perContainer := kaiContainerOf(key)
		switch {
		case key == kaiContainer:
			e.named(e.pod.Annotations[key], key)
		case strings.HasSuffix(key, kaiModeSuffix):
			e.ignore("annotation " + key)
		case perContainer:
			e.named(name, key)
			asked = true
		case key != kaiCards:
			asked = true
		}
	}
	if cards, found := e.pod.Annotations[kaiCards]; found && !asked {
		e.refuse(e.annotationPath(kaiCards), cards, "this counts the cards of a share: add %s or %s", kaiFraction, kaiMemory)
	}
}

// fromKAI reads shares of memory, each per card. KAI reserves no compute.
func fromKAI(e *editor, c *container, nvidia count) ask {
	asks := []ask{e.kaiQuantity(c)}
	name, named := e.pod.Annotations[kaiContainer]
	if named && name == c.Name || !named && c == e.kaiFirst() {
		asks = append(asks, e.kaiFraction(), e.kaiMemory())
	}
	var a ask
	for _, other := range asks {
		if other.at != nil && a.at != nil {
			e.refuse(other.at, other.String(), "KAI takes only one of this and %s: remove one", a.at)
		} else if other.at != nil {
			a = other
		}
	}
	if a.at == nil {
		return ask{}
	}
	if text, found := e.pod.Annotations[kaiCards]; found {
		cards := e.parseNumber(text, e.annotationPath(kaiCards), share.MaxCards, "cards")
		if a.Cards = int(cards.value); a.Cards == 0 {
			e.refuse(e.annotationPath(kaiCards), text, "write at least 1")
		}
	}
	if nvidia.cards > 0 {
		e.refuse(nvidia.at, nvidia.text, "KAI takes only one of this and %s: remove one", a.at)
	}
	return a
}

// kaiFirst is KAI's "first container", as its author saw the pod before any injector did.
func (e *editor) kaiFirst() *container {
	if e.first == nil {
		apps := e.containers[len(e.pod.Spec.InitContainers):]
		for i := len(apps) - 1; i >= 0; i-- {
			if e.first == nil || !isKnownSidecar(apps[i].Name) {
				e.first = apps[i]
			}
		}
	}
	return e.first
}

func (e *editor) kaiFraction() ask {
	text, found := e.pod.Annotations[kaiFraction]
	if !found {
		return ask{}
	}
	at := e.annotationPath(kaiFraction)
	s, err := share.Request{GPU: text}.Share()
	if err != nil || s.Cards != 1 || s.MemoryFraction == percent(100) {
		e.refuse(at, text, `write a number from 0.01 to under 1, such as "0.5"`)
	}
	return ask{Share: share.Share{Cards: 1, MemoryFraction: s.MemoryFraction}, at: at}
}

func (e *editor) kaiMemory() ask {
	text, found := e.pod.Annotations[kaiMemory]
	if !found {
		return ask{}
	}
	at := e.annotationPath(kaiMemory)
	memory := e.parseNumber(text, at, largestCardMiB, "MiB")
	if memory.value == 0 {
		e.refuse(at, text, "write at least 1, in MiB")
	}
	return ask{Share: share.Share{Cards: 1, MemoryMiB: memory.value}, at: at}
}

// kaiQuantity books the limit, where KAI books the request and lets the card be overbooked.
func (e *editor) kaiQuantity(c *container) ask {
	read := func(key string) ask {
		text, found := e.pod.Annotations[key]
		if !found {
			return ask{}
		}
		s, err := share.Request{Memory: text}.Share()
		if unclear, ok := errors.AsType[*share.RequestError](err); ok {
			e.refuse(e.annotationPath(key), text, "%s", unclear.Fix)
		} else if s.Cards == 0 {
			e.refuse(e.annotationPath(key), text, "write a size, such as 8Gi")
		}
		return ask{Share: s, at: e.annotationPath(key)}
	}
	request, limit := read(kaiPrefix+c.Name+kaiRequestSuffix), read(kaiPrefix+c.Name+kaiLimitSuffix)
	switch {
	case limit.at == nil:
		return request
	case request.MemoryMiB > limit.MemoryMiB:
		e.refuse(request.at, request.String(), "write at most the limit, which is %d MiB", limit.MemoryMiB)
	case request.at != nil && request.MemoryMiB < limit.MemoryMiB:
		e.warn("container %s books its limit of %d MiB, where KAI books its request: gpuslice never overbooks a card", c.Name, limit.MemoryMiB)
	}
	return limit
}
