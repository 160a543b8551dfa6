package spark

import (
	"cmp"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/webhook/internal/mutate"
	"github.com/gpuslice/gpuslice/webhook/internal/policy"
)

// role is the rewrite of the driver or of the executors.
type role struct {
	app  *application
	name roleName
	path *field.Path
	// fields is empty for Apache's kind, which has only the template.
	fields roleFields

	// template is a draft, which has Spark's container at index container. It
	// joins the spec only if it comes to differ from blank.
	template  object
	blank     string
	container int
	// noTemplate says why the role must not be given a template, if so.
	noTemplate string
	// carried lists the fields that were copied into the draft, and stranded
	// those that only the operator's webhook can apply.
	carried, stranded []string

	// origins pairs paths in the predicted pod with where the user wrote their values.
	origins   []string
	predicted *corev1.Pod
	policy    *policy.Effective
	admitted  mutate.Result
}

// readRole returns nil if it has refused the role.
func (a *application) readRole(name roleName) *role {
	key := a.kind.roleKey(name)
	r := &role{app: a, name: name, path: a.kind.specPath().Child(key)}
	written := find(a.spec, key)[a.kind.template]
	template, problem := decode[corev1.PodTemplateSpec](written, r.templatePath())
	if problem == nil && a.kind.kubeflow {
		r.fields, problem = decode[roleFields](a.spec[key], r.path)
	}
	if problem != nil {
		a.refuse(problem)
		return nil
	}

	if r.template, _ = treeOf(written).(object); r.template == nil {
		r.template, r.noTemplate = object{}, r.barToTemplate()
	}
	own := name.container()
	if !a.kind.kubeflow {
		own = a.conf[name.conf("podTemplateContainerName")]
	}
	// Spark takes the first container if none has the name.
	r.container = max(0, slices.IndexFunc(template.Spec.Containers, func(c corev1.Container) bool { return c.Name == own }))
	if containers := listOf(r.podSpec()["containers"]); len(containers) <= r.container {
		r.container, r.podSpec()["containers"] = 0, []any{object{"name": cmp.Or(own, name.container())}}
	}
	if r.sparkContainer() == nil {
		a.refuse(field.Required(r.containerPath(), "write a container"))
		return nil
	}
	r.blank = fingerprint(r.template)
	return r
}

func (r *role) barToTemplate() string {
	if r.hasTemplateFile() {
		return "an inline template would hide its podTemplateFile"
	}
	if k := r.app.kind; k.outdated != nil && k.outdated(k.crd) {
		return "its CRD is too old to hold a template"
	}
	version, _ := r.app.spec["sparkVersion"].(string)
	major, _, _ := strings.Cut(strings.TrimPrefix(version, "v"), ".")
	if n, _ := strconv.Atoi(major); version != "" && n < 3 {
		return "a template needs a sparkVersion of 3 or later"
	}
	return ""
}

func (r *role) hasTemplateFile() bool { return r.app.conf[r.name.conf("podTemplateFile")] != "" }

func (r *role) templatePath() *field.Path { return r.path.Child(r.app.kind.template) }

func (r *role) containerPath() *field.Path {
	return r.templatePath().Child("spec", "containers").Index(r.container)
}

func (r *role) limitPath(name corev1.ResourceName) *field.Path {
	return r.containerPath().Child("resources", "limits").Key(string(name))
}

func (r *role) podSpec() object { return ensure(r.template, "spec") }

func (r *role) sparkContainer() object {
	container, _ := listOf(r.podSpec()["containers"])[r.container].(object)
	return container
}

// cameFrom notes that the value at inPod was written at source. Of two notes, the later counts.
func (r *role) cameFrom(inPod, source *field.Path) {
	r.origins = append(r.origins, source.String(), inPod.String())
}

// admit runs the pod rules on the pod that the role would get, and reports their objections in the application's terms.
func (r *role) admit() {
	if r.predict(); r.predicted == nil {
		return
	}
	r.policy = r.app.request.Policies.For(r.predicted.Labels)
	r.admitted = mutate.Pod(r.predicted, r.templatePath(), r.policy, r.app.request.HandOver)
	for _, warning := range r.admitted.Warnings {
		r.app.warnf("%s: %s", r.name, warning)
	}
	if len(r.admitted.Refusals) == 0 {
		return
	}
	slices.Reverse(r.origins)
	toSource := strings.NewReplacer(r.origins...)
	for _, refusal := range r.admitted.Refusals {
		refusal.Field, refusal.Detail = toSource.Replace(refusal.Field), toSource.Replace(refusal.Detail)
		if strings.HasSuffix(refusal.Field, ".batchScheduler") {
			refusal.Detail = "this scheduler would start the pods with no card: remove it, or list it in a GPUPolicy's placement.replaceSchedulers"
		}
		r.app.refuse(refusal)
	}
}

func (r *role) wantsGPU() bool { return r.admitted.GPU || slices.Contains(r.carried, gpuField) }

// share is that of Spark's own container.
func (r *role) share() share.Share {
	if r.admitted.Limits == nil {
		return share.Share{}
	}
	s, _ := r.admitted.Limits.Share(r.predicted.Spec.Containers[r.container].Name)
	return s
}
