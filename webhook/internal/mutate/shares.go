package mutate

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	strictjson "sigs.k8s.io/json"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/webhook/internal/policy"
)

// exactPrefix, with a container's name, keys a share that the container's
// resources can only approximate, such as a policy's third of a card. It is a
// request like any other, and not a record: each pass checks it afresh.
const exactPrefix = "share.gpuslice.dev/"

// writeShares puts each share into its container's resources, and gathers the Limits.
func (e *editor) writeShares() {
	e.pinAnnotated()
	e.removeTranslated()
	var limits share.Limits
	for _, c := range e.containers {
		if c.ask.Cards == 0 {
			continue
		}
		limits.Containers = append(limits.Containers, share.ContainerLimits{Name: c.Name, Share: c.ask.Share})
		e.removeResource(c, share.ResourceNVIDIA, c.ask.cause)
		e.writeResources(c)
		if _, found := e.pod.Annotations[exactPrefix+c.Name]; !found && !c.annotated && !e.readsBack(c) {
			text, _ := json.Marshal(c.ask.Share) // A Share always marshals.
			e.setAnnotation(exactPrefix+c.Name, string(text), c.ask.cause)
		}
	}
	if len(limits.Containers) == 0 {
		return
	}
	e.translateAnnotations()
	limits.Models = e.models()
	limits.Ceiling = share.Ceiling{MemoryMiB: e.policy.MaxMemoryMiB.Value, MemoryFraction: e.policy.MaxPart.Value, Models: e.policy.Models.Value}
	limits.Enforcement.Memory, limits.Enforcement.Compute = e.policy.MemoryAction.Value, e.policy.ComputeAction.Value
	e.Limits = &limits
}

// resourcesOf returns a share's resources. There is always one, so that a
// scheduler that calls the extender only for these resources sees the pod.
func resourcesOf(s share.Share) corev1.ResourceList {
	list := s.Resources()
	if len(list) == 0 && s.Cards > 0 {
		list[share.ResourceCards] = *resource.NewQuantity(int64(s.Cards), resource.DecimalSI)
	}
	return list
}

// holds reports whether a container's limits are those that the share would give it.
func holds(c *container, s share.Share) bool {
	return s.Cards > 0 && listHolds(c.Resources.Limits, resourcesOf(s))
}

func listHolds(list, want corev1.ResourceList) bool {
	return !slices.ContainsFunc(share.ResourceNames(), func(name corev1.ResourceName) bool {
		have, has := list[name]
		wanted, wants := want[name]
		return has != wants || !equal(have, wanted)
	})
}

func (e *editor) writeResources(c *container) {
	want := resourcesOf(c.ask.Share)
	if listHolds(c.Resources.Limits, want) && listHolds(c.Resources.Requests, want) {
		return
	}
	var written []string
	for _, name := range share.ResourceNames() {
		quantity, wanted := want[name]
		if !wanted {
			e.removeResource(c, name, c.ask.cause)
			continue
		}
		put(&c.Resources.Limits, name, quantity)
		put(&c.Resources.Requests, name, quantity)
		written = append(written, fmt.Sprintf("%s=%s", name, &quantity))
	}
	e.change(c.ask.cause, "container %s: set requests and limits %s", c.Name, strings.Join(written, ", "))
}

func (e *editor) removeResource(c *container, name corev1.ResourceName, cause string) {
	if amount := e.amount(c, name); amount != "" {
		delete(c.Resources.Limits, name)
		delete(c.Resources.Requests, name)
		e.change(cause, "container %s: removed %s=%s", c.Name, name, amount)
	}
}

// readsBack reports whether a container's resources alone give its share.
func (e *editor) readsBack(c *container) bool {
	s, err := share.Request{Memory: e.amount(c, share.ResourceMemory), Compute: e.amount(c, share.ResourceCompute), Cards: e.amount(c, share.ResourceCards)}.Share()
	return err == nil && s == c.ask.Share
}

// exactShare reads the share that an earlier pass kept for a container.
func (e *editor) exactShare(c *container, nvidia count) ask {
	key := exactPrefix + c.Name
	text, found := e.pod.Annotations[key]
	if !found {
		return ask{}
	}
	a := ask{cause: "annotation " + key, at: e.annotationPath(key)}
	unknown, err := strictjson.UnmarshalStrict([]byte(text), &a.Share)
	if err == nil {
		_, err = share.Limits{Containers: []share.ContainerLimits{{Name: c.Name, Share: a.Share}}}.Encode()
	}
	if err != nil || len(unknown) > 0 || !e.couldBeAsked(a.Share) {
		e.refuse(a.at, text, "gpuslice writes this annotation, and would not write this here: remove it, and ask with %s", share.GPUAnnotation)
		return ask{}
	}
	e.requireCount(a, nvidia)
	return a
}

// couldBeAsked keeps the exact annotation from giving what no other spelling
// would, such as a part of the memory that no quota counts.
func (e *editor) couldBeAsked(s share.Share) bool {
	tiny := func(f share.Fraction) bool { return !f.IsZero() && f.Of(100) == 0 }
	if tiny(s.Compute) || tiny(s.MemoryFraction) {
		return false
	}
	return s.MemoryMiB > 0 || s.MemoryFraction == s.Compute ||
		slices.ContainsFunc(e.dialects, func(d *dialect) bool { return d.memoryFractions })
}

// models reads the card models that the pod accepts.
func (e *editor) models() []string {
	text, found := e.pod.Annotations[share.ModelsAnnotation]
	if !found {
		return nil
	}
	const most = 32
	models := strings.SplitN(text, ",", most+1)
	for i, model := range models {
		models[i] = strings.TrimSpace(model)
	}
	if len(models) > most || slices.ContainsFunc(models, func(model string) bool { return !policy.IsModel(model) }) {
		e.refuse(e.annotationPath(share.ModelsAnnotation), text, `write 1 to %d models with commas between them, such as "A10,T4"`, most)
		return nil
	}
	allowed := e.policy.Models
	if !slices.ContainsFunc(models, func(model string) bool {
		return share.MatchesModel(allowed.Value, model) ||
			slices.ContainsFunc(allowed.Value, func(other string) bool { return share.MatchesModel([]string{model}, other) })
	}) {
		e.warn("%s asks for %s, but %s allows only %s: the pod waits for a card that is both",
			share.ModelsAnnotation, text, allowed.Source, strings.Join(allowed.Value, ","))
	}
	return models
}

func put(list *corev1.ResourceList, name corev1.ResourceName, quantity resource.Quantity) {
	if *list == nil {
		*list = corev1.ResourceList{}
	}
	(*list)[name] = quantity.DeepCopy()
}

func equal(a, b resource.Quantity) bool { return !exceeds(a, b) && !exceeds(b, a) }

// exceeds is Quantity.Cmp without its weakness: Cmp writes out every digit of 1e999999999.
func exceeds(a, b resource.Quantity) bool {
	if a.IsZero() || b.IsZero() {
		return a.Sign() > b.Sign()
	}
	const vast = 1e30
	if x, y := a.AsApproximateFloat64(), b.AsApproximateFloat64(); max(x, -x, y, -y) > vast {
		return x > y
	}
	return a.Cmp(b) > 0
}
