package mutate

import (
	"errors"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/gpuslice/gpuslice/api/share"
)

const (
	domain = "gpuslice.dev/"
	// sparkRoleLabel is set by Spark on its drivers and executors.
	sparkRoleLabel = "spark-role"
)

// ask is one spelling of a container's share. The zero value is no spelling at
// all; one with a cause and no cards asks for zero.
type ask struct {
	share.Share
	// cause says, for people, where the share came from.
	cause string
	at    *field.Path
}

func (a ask) made() bool { return a.cause != "" }

// count is a number of cards as it was written. Its text is empty if there is none.
type count struct {
	text  string
	cards int
	at    *field.Path
}

// readShares works out what each container asks for. It changes nothing.
func (e *editor) readShares() {
	e.readDialects()
	annotated := e.annotatedRequest()
	if annotated != (share.Request{}) {
		e.markAnnotated()
	}
	var shared, whole *container
	for _, c := range e.containers {
		e.readShare(c, annotated)
		if c.wholeCards {
			whole = c
		}
		if c.ask.Cards == 0 {
			continue
		}
		shared = c
		if err := e.policy.Allows(c.ask.Share); err != nil {
			e.refuse(c.ask.at, c.ask.String(), "%v", err)
		}
	}
	e.GPU = shared != nil || whole != nil
	if shared != nil && whole != nil {
		e.refuse(e.resourcePath(whole, share.ResourceNVIDIA), e.amount(whole, share.ResourceNVIDIA),
			"container %s has a share, and no node offers both shares and NVIDIA's whole cards: ask for %s here", shared.Name, share.ResourceCards)
	}
	if shared != nil {
		e.refuseUntranslated()
	}
}

// readShare gathers every spelling of one container's share, and requires them to agree.
func (e *editor) readShare(c *container, annotated share.Request) {
	refusals := len(e.Refusals)
	e.refuseUnknownResources(c)
	nvidia := e.count(c, share.ResourceNVIDIA)
	own := share.Request{Memory: e.amount(c, share.ResourceMemory), Compute: e.amount(c, share.ResourceCompute), Cards: e.amount(c, share.ResourceCards)}

	asks := e.translate(c, nvidia)
	if exact := e.exactShare(c, nvidia); exact.made() {
		asks = append(asks, exact)
	}
	// Resources that an earlier pass wrote are rounded, and say nothing new.
	echo := slices.ContainsFunc(asks, func(a ask) bool { return holds(c, a.Share) })
	if c.annotated {
		cards := e.count(c, share.ResourceCards)
		locate := func(key string) *field.Path { return e.annotationPath(key) }
		if before, err := counted(annotated, cards.text).Share(); err == nil && holds(c, before) {
			echo = true
		}
		asks = append(asks, e.resolve(annotated, "annotation", locate, cards, nvidia))
		if own.Memory == "" && own.Compute == "" {
			echo = true
		}
		own = counted(own, annotated.Cards)
	}
	if own != (share.Request{}) && !echo {
		locate := func(key string) *field.Path { return e.resourcePath(c, corev1.ResourceName(key)) }
		asks = append(asks, e.resolve(own, "resource", locate, nvidia))
	}
	if len(e.Refusals) > refusals {
		return
	}
	if len(asks) == 0 {
		e.readCount(c, nvidia)
		return
	}
	c.ask = asks[0]
	for _, other := range asks[1:] {
		if other.Share != c.ask.Share {
			e.refuse(other.at, other.String(), "%s gives container %s %s: keep one of the two", c.ask.at, c.Name, c.ask.Share)
		}
	}
}

// readCount settles a container that has named no share, and may have counted cards.
func (e *editor) readCount(c *container, nvidia count) {
	switch fallback := e.policy.DefaultShare(e.pod.Labels[sparkRoleLabel]); {
	case nvidia.text == "":
	case nvidia.cards == 0:
		c.ask = ask{cause: "resource " + string(share.ResourceNVIDIA), at: nvidia.at}
	case e.untranslated(c) != nil:
		c.wholeCards = true
	case fallback.IsSet():
		s, err := counted(fallback.Value, nvidia.text).Share()
		if err != nil {
			e.refuse(nvidia.at, nvidia.text, "the default share of %s does not suit this many cards: %v", fallback.Source, err)
		}
		c.ask = ask{Share: s, cause: "default of " + fallback.Source, at: nvidia.at}
	default:
		c.ask = e.translateCount(nvidia)
		c.wholeCards = !c.ask.made()
	}
}

// resolve parses a request, whose cards are counted by itself and by any of counts alike.
func (e *editor) resolve(request share.Request, kind string, locate func(key string) *field.Path, counts ...count) ask {
	keys := slices.Sorted(maps.Keys(request.Annotations()))
	cardsAt := locate(string(share.ResourceCards))
	for _, n := range counts {
		if request.Cards == "" && n.text != "" {
			request.Cards, cardsAt = n.text, n.at
		}
	}
	s, err := request.Share()
	if unclear, ok := errors.AsType[*share.RequestError](err); ok {
		at := locate(unclear.Key)
		if unclear.Key == string(share.ResourceCards) {
			at = cardsAt
		}
		e.refuse(at, unclear.Value, "%s", unclear.Fix)
		return ask{}
	}
	a := ask{Share: s, cause: kind + " " + strings.Join(keys, ", "), at: locate(keys[len(keys)-1])}
	for _, n := range counts {
		e.requireCount(a, n)
	}
	return a
}

func (e *editor) requireCount(a ask, n count) {
	if n.text != "" && n.cards != a.Cards {
		e.refuse(n.at, n.text, "%s asks for %s: make the two agree, or remove one", a.at, a.Share)
	}
}

// counted gives a request a number of cards, unless it has one.
func counted(request share.Request, cards string) share.Request {
	if request.Cards == "" {
		request.Cards = cards
	}
	return request
}

// amount returns a container's limit of an extended resource, else its request, else "".
func (e *editor) amount(c *container, name corev1.ResourceName) string {
	limit, limited := c.Resources.Limits[name]
	request, requested := c.Resources.Requests[name]
	switch {
	case limited && requested && !equal(limit, request):
		e.refuse(e.resourcesPath(c).Child("requests").Key(string(name)), request.String(),
			"a request must equal its limit, which is %s: remove the request", &limit)
		return limit.String()
	case limited:
		return limit.String()
	case requested:
		return request.String()
	}
	return ""
}

func (e *editor) count(c *container, name corev1.ResourceName) count {
	text := e.amount(c, name)
	if text == "" {
		return count{}
	}
	at := e.resourcePath(c, name)
	s, err := share.Request{Cards: text}.Share()
	if unclear, ok := errors.AsType[*share.RequestError](err); ok {
		e.refuse(at, text, "%s", unclear.Fix)
	}
	return count{text: text, cards: s.Cards, at: at}
}

func (e *editor) refuseUnknownResources(c *container) {
	for _, name := range resourceNames(c) {
		if strings.HasPrefix(string(name), domain) && !slices.Contains(share.ResourceNames(), name) {
			e.refuse(e.resourcePath(c, name), e.amount(c, name), "no node offers this resource: ask for %s, %s or %s, or use the annotation %s",
				share.ResourceMemory, share.ResourceCompute, share.ResourceCards, share.GPUAnnotation)
		}
	}
}

// resourceNames returns the names among a container's limits and requests, in order.
func resourceNames(c *container) []corev1.ResourceName {
	names := slices.AppendSeq(slices.Collect(maps.Keys(c.Resources.Limits)), maps.Keys(c.Resources.Requests))
	slices.Sort(names)
	return slices.Compact(names)
}

// annotatedRequest reads the pod's share annotations.
func (e *editor) annotatedRequest() share.Request {
	read := func(key string) string {
		value, found := e.pod.Annotations[key]
		if found && value == "" {
			e.refuse(e.annotationPath(key), value, "write a value, or remove the annotation")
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
