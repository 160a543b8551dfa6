package mutate

import (
	"cmp"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/webhook/internal/policy"
)

// pair is the request and the limit of one resource. Nil is unset, and a limit of zero is no limit.
type pair struct {
	request, limit *resource.Quantity
}

func (p pair) or(q pair) pair { return pair{cmp.Or(p.request, q.request), cmp.Or(p.limit, q.limit)} }

func (p pair) String() string {
	request, limit := "no request", "no limit"
	if p.request != nil {
		request = "request " + p.request.String()
	}
	if limited(p.limit) {
		limit = "limit " + p.limit.String()
	}
	return request + ", " + limit
}

func limited(limit *resource.Quantity) bool { return limit != nil && !limit.IsZero() }

func valueOf(s policy.Setting[resource.Quantity]) *resource.Quantity {
	if !s.IsSet() {
		return nil
	}
	return new(s.Value.DeepCopy())
}

// atMost returns q, or the bound if that is one and is smaller.
func atMost(q, bound *resource.Quantity) *resource.Quantity {
	if q != nil && limited(bound) && exceeds(*q, *bound) {
		return bound
	}
	return q
}

// settle fills what the user left out, from policy and then from the fallback,
// so that request <= limit <= max. It reports whether max took the place of "no limit".
// The user's own values must already be within max.
func settle(user, fallback pair, size *policy.Size) (settled pair, capped bool) {
	defaults, ceiling := pair{valueOf(size.Request), valueOf(size.Limit)}, valueOf(size.Max)
	settled = user.or(defaults).or(fallback)
	if user.request == nil {
		settled.request = atMost(atMost(settled.request, ceiling), user.limit)
		if defaults.request == nil {
			settled.request = atMost(settled.request, cmp.Or(user.limit, defaults.limit))
		}
	}
	if user.limit == nil && limited(settled.limit) && settled.request != nil && exceeds(*settled.request, *settled.limit) {
		settled.limit = settled.request
	}
	if capped = ceiling != nil && !limited(settled.limit); capped {
		settled.limit = ceiling
	}
	settled.limit = atMost(settled.limit, ceiling)
	if settled.request == nil && limited(settled.limit) {
		// Kubernetes would otherwise reserve the whole limit.
		settled.request = &resource.Quantity{}
	}
	return settled, capped
}

// sized names one resource of one container.
type sized struct {
	container string
	resource  corev1.ResourceName
}

// sizeSidecars applies policy's sidecars. An injector's sidecar is sized both by
// annotation and in place, so it comes out the same whichever webhook runs first.
func (e *editor) sizeSidecars() {
	injected := map[sized]bool{}
	for _, in := range injectors {
		if !in.active(e) {
			continue
		}
		sizes, _ := e.policy.Sidecar(in.containers[0])
		forced := ""
		for i, k := range in.knobs {
			if in.allOrNothing && k.requestKey != "" && !e.podLevel(policy.SidecarResources[i]) {
				forced = cmp.Or(forced, sizes[i].Source())
			}
		}
		for i, k := range in.knobs {
			if cause := cmp.Or(sizes[i].Source(), forced); cause != "" && k.requestKey != "" {
				e.sizeInjected(in, k, policy.SidecarResources[i], &sizes[i], cause)
				for _, name := range in.containers {
					injected[sized{name, policy.SidecarResources[i]}] = true
				}
			}
		}
	}
	for _, c := range e.containers {
		sizes, found := e.policy.Sidecar(c.Name)
		for i, name := range policy.SidecarResources {
			if found && sizes[i].Source() != "" && !injected[sized{c.Name, name}] {
				e.sizePlain(c, name, &sizes[i])
			}
		}
	}
}

func (e *editor) sizePlain(c *container, name corev1.ResourceName, size *policy.Size) {
	user := pairOf(c, name)
	// Kubernetes has done this before a pod reaches us, but not to a template.
	user.request = cmp.Or(user.request, user.limit)
	locate := func(list string) *field.Path { return e.resourcesPath(c).Child(list).Key(string(name)) }
	if !e.withinMax(c.Name, user, size, locate) || limited(user.limit) || e.leftToPod(c.Name, name) {
		return
	}
	settled, capped := settle(user, pair{}, size)
	if capped {
		e.warnCapped(c.Name, name, size)
	}
	if user.limit == nil || capped {
		e.resize(c, name, settled, size.Source())
	}
}

func (e *editor) sizeInjected(in *injector, k knob, name corev1.ResourceName, size *policy.Size, cause string) {
	sidecar := in.containers[0]
	refusals := len(e.Refusals)
	user := pair{e.annotatedQuantity(k.requestKey), e.annotatedQuantity(k.limitKey)}
	locate := func(list string) *field.Path {
		return e.annotationPath(map[string]string{"requests": k.requestKey, "limits": k.limitKey}[list])
	}
	var present pair
	if c := e.byName[sidecar]; c != nil {
		present = pairOf(c, name)
		if in.declared != nil && in.declared(e.pod, c.Container) && user == (pair{}) {
			user, locate = present, func(list string) *field.Path { return e.resourcesPath(c).Child(list).Key(string(name)) }
		}
	}
	if user.request != nil && limited(user.limit) && exceeds(*user.request, *user.limit) {
		e.refuse(locate("requests"), user.request.String(), "write at most the limit, which is %s", user.limit)
	}
	if len(e.Refusals) > refusals || !e.withinMax(sidecar, user, size, locate) || e.leftToPod(sidecar, name) {
		return
	}
	settled, capped := settle(user, in.fallback(k, user, present), size)
	if capped {
		e.warnCapped(sidecar, name, size)
	}
	if settled.limit == nil && in.mirrors {
		settled.limit = &resource.Quantity{}
	}
	e.annotateQuantity(k.requestKey, settled.request, cause)
	e.annotateQuantity(k.limitKey, settled.limit, cause)
	for _, containerName := range in.containers {
		if c := e.byName[containerName]; c != nil {
			e.resize(c, name, settled, cause)
		}
	}
}

func pairOf(c *container, name corev1.ResourceName) (p pair) {
	if q, found := c.Resources.Requests[name]; found {
		p.request = &q
	}
	if q, found := c.Resources.Limits[name]; found {
		p.limit = &q
	}
	return p
}

// annotatedQuantity reads an injector's annotation. Empty text, which is Vault's "leave it out", is zero.
func (e *editor) annotatedQuantity(key string) *resource.Quantity {
	text, found := e.pod.Annotations[key]
	if !found {
		return nil
	}
	q, err := share.ParseQuantity(cmp.Or(text, "0"))
	if err != nil {
		e.refuse(e.annotationPath(key), text, "%v", err)
	}
	return &q
}

func (e *editor) annotateQuantity(key string, want *resource.Quantity, cause string) {
	if have := e.annotatedQuantity(key); want == nil || have != nil && equal(*have, *want) {
		return
	}
	e.setAnnotation(key, want.String(), cause)
	e.Changes[len(e.Changes)-1].Minor = true
}

// withinMax refuses a value past max. locate gives the path of the one in "limits" or in "requests".
func (e *editor) withinMax(name string, user pair, size *policy.Size, locate func(list string) *field.Path) bool {
	within := func(q *resource.Quantity, list string) bool {
		past := q != nil && size.Max.IsSet() && exceeds(*q, size.Max.Value)
		if past {
			e.refuse(locate(list), q.String(), "%s allows %s at most %s: ask for that or less", size.Max.Source, name, valueOf(size.Max))
		}
		return !past
	}
	return within(user.limit, "limits") && within(user.request, "requests")
}

func (e *editor) warnCapped(container string, name corev1.ResourceName, size *policy.Size) {
	e.warn("%s would have no %s limit, so it gets the max of %s, which is %s", container, name, size.Max.Source, valueOf(size.Max))
}

// podLevel reports whether spec.resources budgets the resource. The containers'
// sum must then stay within it, which a default could break.
func (e *editor) podLevel(name corev1.ResourceName) bool {
	budget := e.pod.Spec.Resources
	return budget != nil && len(budget.Limits)+len(budget.Requests) > 0 &&
		slices.Contains([]corev1.ResourceName{corev1.ResourceCPU, corev1.ResourceMemory}, name)
}

func (e *editor) leftToPod(container string, name corev1.ResourceName) bool {
	if !e.podLevel(name) {
		return false
	}
	e.warn("%s gets no default cpu or memory from policy, as the pod has a budget in spec.resources", container)
	return true
}

func (e *editor) resize(c *container, name corev1.ResourceName, want pair, cause string) {
	have := pairOf(c, name)
	if !limited(want.limit) {
		want.limit = nil
		if have.request == nil && want.request != nil && want.request.IsZero() {
			want.request = nil
		}
	}
	same := func(a, b *resource.Quantity) bool { return a == b || a != nil && b != nil && equal(*a, *b) }
	if same(have.request, want.request) && same(have.limit, want.limit) {
		return
	}
	write := func(list *corev1.ResourceList, have, want *resource.Quantity) {
		if want == nil {
			delete(*list, name)
		} else if !same(have, want) {
			put(list, name, *want)
		}
	}
	write(&c.Resources.Requests, have.request, want.request)
	write(&c.Resources.Limits, have.limit, want.limit)
	what := fmt.Sprintf("container %s: set %s to %s", c.Name, name, want)
	if have != (pair{}) {
		what += fmt.Sprintf(", in place of %s", have)
	}
	e.Changes = append(e.Changes, Change{What: what, Cause: cause, Minor: true})
}
