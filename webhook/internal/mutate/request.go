package mutate

import (
	"cmp"
	"errors"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/gpuslice/gpuslice/api/share"
)

const (
	domain = "gpuslice.dev/"
	// sparkRoleLabel is set by Spark on its drivers and executors.
	sparkRoleLabel = "spark-role"
)

// requestedShare is a container's share as one source gives it: annotations, resources, a
// dialect or a policy's default. With no cards it is an explicit request for no GPU.
type requestedShare struct {
	share.Share
	// cause says, for people, where the share came from.
	cause string
	// at is the field that asked for it. It is nil if the source says nothing.
	at *field.Path
}

func (a requestedShare) isSet() bool { return a.at != nil }

// cardCount is a number of cards as it was written. Its text is empty if there is none.
type cardCount struct {
	text  string
	cards int
	at    *field.Path
}

// readShares works out what each container asks for. It changes nothing.
func (m *mutator) readShares() {
	m.readDialects()
	m.hasRivalResource = slices.ContainsFunc(m.containers, func(c *container) bool { return len(c.rivalResources()) > 0 })
	annotated := m.annotatedRequest()
	if annotated != (share.Request{}) {
		m.markAnnotated()
	}
	var shared, whole *container
	for _, c := range m.containers {
		m.readShare(c, annotated)
		if c.wholeCards {
			whole = c
		}
		if c.requested.Cards == 0 {
			continue
		}
		shared = c
		if err := m.policy.Allows(c.requested.Share); err != nil {
			m.refuse(c.requested.at, c.requested.String(), "%v", err)
		}
	}
	m.GPU = shared != nil || whole != nil
	if shared != nil && whole != nil {
		m.refuse(m.resourcePath(whole, share.ResourceNVIDIA), m.amount(whole, share.ResourceNVIDIA),
			"container %s has a share, and no node offers both shares and NVIDIA's whole cards: ask for %s here", shared.Name, share.ResourceCards)
	}
	if shared != nil {
		m.refuseRivalResources()
	}
}

// readShare reads one container's share from every source, and requires them to agree.
func (m *mutator) readShare(c *container, annotated share.Request) {
	refusals := len(m.Refusals)
	m.refuseUnknownResources(c)
	nvidia := m.cardCount(c, share.ResourceNVIDIA)
	own := m.resourceRequest(c)

	sources := m.translate(c, nvidia)
	if exact := m.exactShare(c, nvidia); exact.isSet() {
		sources = append(sources, exact)
	}
	// Resources that an earlier pass derived from another source are rounded, so they must not count as a second source.
	derived := slices.ContainsFunc(sources, func(a requestedShare) bool { return hasResourcesOf(c, a.Share) })
	if c.annotated {
		cards := m.cardCount(c, share.ResourceCards)
		sources = append(sources, m.resolve(annotated, "annotation", m.annotationPath, cards, nvidia))
		s, err := withCards(annotated, cards.text).Share()
		onlyCount := own.Memory == "" && own.Compute == ""
		derived = derived || onlyCount || err == nil && hasResourcesOf(c, s)
		own = withCards(own, annotated.Cards)
	}
	if own != (share.Request{}) && !derived {
		locate := func(key string) *field.Path { return m.resourcePath(c, corev1.ResourceName(key)) }
		sources = append(sources, m.resolve(own, "resource", locate, nvidia))
	}
	if len(m.Refusals) > refusals {
		return
	}
	if len(sources) == 0 {
		m.readCardCount(c, nvidia)
		return
	}
	c.requested = sources[0]
	for _, other := range sources[1:] {
		if other.Share != c.requested.Share {
			m.refuse(other.at, other.String(), "%s gives container %s %s: keep one of the two", c.requested.at, c.Name, c.requested.Share)
		}
	}
}

// readCardCount handles a container that names no share, and may ask for nvidia.com/gpu.
func (m *mutator) readCardCount(c *container, nvidia cardCount) {
	switch fallback := m.policy.DefaultShare(m.pod.Labels[sparkRoleLabel]); {
	case nvidia.text == "":
	case nvidia.cards == 0:
		c.requested = requestedShare{cause: "resource " + string(share.ResourceNVIDIA), at: nvidia.at}
	case m.untranslated(c) != nil || m.hasRivalResource:
		c.wholeCards = true
	case fallback.IsSet() && m.limitRangeNeedsCards():
		m.warn("the default share of %s is not applied, as a LimitRange requires %s of each container: remove that resource from the LimitRange", fallback.Source, share.ResourceNVIDIA)
		c.wholeCards = true
	case fallback.IsSet():
		s, err := withCards(fallback.Value, nvidia.text).Share()
		if err != nil {
			m.refuse(nvidia.at, nvidia.text, "the default share of %s does not suit this many cards: %v", fallback.Source, err)
		}
		c.requested = requestedShare{Share: s, cause: "default of " + fallback.Source, at: nvidia.at}
	default:
		c.requested = m.translateCount(nvidia)
		c.wholeCards = !c.requested.isSet()
	}
}

// resolve parses a request. Its number of cards may come from any of counts, and all must agree.
func (m *mutator) resolve(request share.Request, kind string, locate func(key string) *field.Path, counts ...cardCount) requestedShare {
	keys := slices.Sorted(maps.Keys(request.Annotations()))
	cardsAt := locate(string(share.ResourceCards))
	for _, n := range counts {
		if request.Cards == "" && n.text != "" {
			request.Cards, cardsAt = n.text, n.at
		}
	}
	s, err := request.Share()
	if invalid, ok := errors.AsType[*share.RequestError](err); ok {
		at := locate(invalid.Key)
		if invalid.Key == string(share.ResourceCards) {
			at = cardsAt
		}
		m.refuse(at, invalid.Value, "%s", invalid.Fix)
		return requestedShare{}
	}
	a := requestedShare{Share: s, cause: kind + " " + strings.Join(keys, ", "), at: locate(keys[len(keys)-1])}
	for _, n := range counts {
		m.requireCount(a, n)
	}
	return a
}

func (m *mutator) requireCount(a requestedShare, n cardCount) {
	if n.text != "" && n.cards != a.Cards {
		m.refuse(n.at, n.text, "%s asks for %s: make the two agree, or remove one", a.at, a.Share)
	}
}

// withCards gives a request a number of cards, unless it has one.
func withCards(request share.Request, cards string) share.Request {
	request.Cards = cmp.Or(request.Cards, cards)
	return request
}

// amount returns a container's limit of an extended resource, else its request, else "".
func (m *mutator) amount(c *container, name corev1.ResourceName) string {
	limit, limited := c.Resources.Limits[name]
	request, requested := c.Resources.Requests[name]
	if limited && requested && !equal(limit, request) {
		m.refuse(m.resourcesPath(c).Child("requests").Key(string(name)), request.String(),
			"a request must equal its limit, which is %s: remove the request", &limit)
	}
	switch {
	case limited:
		return limit.String()
	case requested:
		return request.String()
	}
	return ""
}

func (m *mutator) cardCount(c *container, name corev1.ResourceName) cardCount {
	text := m.amount(c, name)
	if text == "" {
		return cardCount{}
	}
	at := m.resourcePath(c, name)
	s, err := share.Request{Cards: text}.Share()
	if invalid, ok := errors.AsType[*share.RequestError](err); ok {
		m.refuse(at, text, "%s", invalid.Fix)
	}
	return cardCount{text: text, cards: s.Cards, at: at}
}

func (m *mutator) refuseUnknownResources(c *container) {
	for _, name := range sets.List(sets.KeySet(c.Resources.Limits).Union(sets.KeySet(c.Resources.Requests))) {
		if strings.HasPrefix(string(name), domain) && !slices.Contains(share.ResourceNames(), name) {
			m.refuse(m.resourcePath(c, name), m.amount(c, name), "no node offers this resource: ask for %s, %s or %s, or use the annotation %s",
				share.ResourceMemory, share.ResourceCompute, share.ResourceCards, share.GPUAnnotation)
		}
	}
}

// resourceRequest reads a container's share resources.
func (m *mutator) resourceRequest(c *container) share.Request {
	return share.Request{Memory: m.amount(c, share.ResourceMemory), Compute: m.amount(c, share.ResourceCompute), Cards: m.amount(c, share.ResourceCards)}
}

// annotatedRequest reads the pod's share annotations.
func (m *mutator) annotatedRequest() share.Request {
	read := func(key string) string {
		value, found := m.pod.Annotations[key]
		if found && value == "" {
			m.refuse(m.annotationPath(key), value, "write a value, or remove the annotation")
		}
		return value
	}
	return share.Request{
		GPU:     read(share.GPUAnnotation),
		Memory:  read(string(share.ResourceMemory)),
		Compute: read(string(share.ResourceCompute)),
		Cards:   read(string(share.ResourceCards)),
	}
}
