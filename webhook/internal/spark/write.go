package spark

import (
	"cmp"
	"maps"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/webhook/internal/mutate"
	"github.com/gpuslice/gpuslice/webhook/internal/policy"
)

// write puts into the spec what the pod rules decided. The share stays in the
// form of a request, as each pod is admitted in its turn.
func (r *role) write() {
	r.pinDefaultShare()
	r.writeInjectorSizes()
	if r.noTemplate != "" {
		r.writeWithoutTemplate()
		return
	}
	if len(r.stranded) > 0 {
		r.app.warnf("%s gets its %s only if the operator's webhook is on: turn that on, or use the template", r.path, strings.Join(r.stranded, ", "))
	}
	if len(r.carried) > 0 {
		r.app.changed("the operator applies them only through its webhook", "%s: copied %s into the template", r.name, strings.Join(r.carried, ", "))
	}
	r.writePlacement()
	r.writeSidecarSizes("initContainers", r.admitted.Pod.Spec.InitContainers)
	r.writeSidecarSizes("containers", r.admitted.Pod.Spec.Containers)
	if fingerprint(r.template) != r.blank {
		ensure(r.app.spec, r.app.kind.roleKey(r.name))[r.app.kind.template] = r.template
	}
}

// annotate gives the role's pods an annotation that they would not have had.
func (r *role) annotate(key, value, cause string) {
	if _, has := r.predicted.Annotations[key]; has {
		return
	}
	switch {
	case r.noTemplate == "":
		ensure(r.template, "metadata", "annotations")[key] = value
	case r.app.kind.kubeflow:
		ensure(r.app.spec, string(r.name), "annotations")[key] = value
	default:
		ensure(r.app.spec, "sparkConf")[r.name.conf("annotation."+key)] = value
	}
	r.app.changed(cause, "%s: set annotation %s=%s", r.name, key, value)
}

// pinDefaultShare writes a policy's default down, so that all executors of a
// run have one share, the one for which their RAPIDS pool was sized.
func (r *role) pinDefaultShare() {
	fallback := r.policy.DefaultShare(string(r.name))
	if !fallback.IsSet() || r.share().Cards == 0 || !r.hasDefaultShare(fallback.Value) {
		return
	}
	annotations := fallback.Value.Annotations()
	for _, key := range slices.Sorted(maps.Keys(annotations)) {
		r.annotate(key, annotations[key], "default of "+fallback.Source)
	}
}

// hasDefaultShare reports whether the default's annotations would say just what the role gets now.
func (r *role) hasDefaultShare(fallback share.Request) bool {
	got := r.share()
	fallback.Cards = strconv.Itoa(got.Cards)
	if s, err := fallback.Share(); err != nil || s != got || len(r.admitted.Limits.Containers) > 1 {
		return false
	}
	_, counted := r.predicted.Spec.Containers[r.container].Resources.Limits[share.ResourceNVIDIA]
	return counted && !slices.ContainsFunc(mutate.Misplaced(r.predicted.Annotations), func(key string) bool { return key != share.ModelsAnnotation })
}

// writeWithoutTemplate lets annotations stand for the gpu block. The pod rules
// add the rest of what gpuslice would have put in a template.
func (r *role) writeWithoutTemplate() {
	lost := slices.Concat(r.carried, r.stranded)
	if i := slices.Index(lost, gpuField); i >= 0 && r.annotateGPUBlock() {
		lost = slices.Delete(lost, i, i+1)
	}
	if len(lost) > 0 {
		r.app.warnf("%s gets its %s only if the operator's webhook is on, as %s", r.path, strings.Join(lost, ", "), r.noTemplate)
	}
	if r.app.kind.kubeflow && r.hasTemplateFile() {
		r.app.warnf("from version 2.4 the operator ignores %s: move the file's content to %s", r.name.conf("podTemplateFile"), r.templatePath())
	}
}

// annotateGPUBlock reports whether the pods' annotations now ask for all that the block does.
func (r *role) annotateGPUBlock() bool {
	const cause = "the operator applies a gpu block only through its webhook"
	gpu, got := r.fields.GPU, r.share()
	quantity := strconv.FormatInt(gpu.Quantity, 10)
	switch {
	case got.Cards == 0:
		return false
	case gpu.Name == share.ResourceMemory || gpu.Name == share.ResourceCompute || gpu.Name == share.ResourceCards:
		r.annotate(string(gpu.Name), quantity, cause)
	case gpu.Name != share.ResourceNVIDIA:
		return false
	case got.Cards > 1 || got.MemoryFraction.Of(1) == 1:
		r.annotate(string(share.ResourceCards), quantity, cause)
	}
	return true
}

func (r *role) writePlacement() {
	spec, before, after := r.podSpec(), &r.predicted.Spec, &r.admitted.Pod.Spec
	const cause = "it asks for a GPU"
	if added := missing(listOf(treeOf(before.Tolerations)), listOf(treeOf(after.Tolerations))); len(added) > 0 {
		spec["tolerations"] = append(listOf(spec["tolerations"]), added...)
		r.app.changed(cmp.Or(r.policy.Tolerations.Source, cause), "%s: added tolerations for GPU nodes", r.name)
	}
	if !same(treeOf(before.Affinity), treeOf(after.Affinity)) {
		ensure(spec, "affinity")["nodeAffinity"] = treeOf(after.Affinity.NodeAffinity)
		r.app.changed(cmp.Or(r.policy.NodeAffinity.Source, cause), "%s: added affinity for GPU nodes", r.name)
	}
	if name := after.SchedulerName; name != "" && spec["schedulerName"] != name && (r.admitted.Limits != nil || r.app.batchScheduler() != "") {
		spec["schedulerName"] = name
		why := "batchScheduler"
		if r.admitted.Limits != nil {
			why = cmp.Or(r.policy.Profile.Source, "it has a share")
		}
		r.app.changed(why, "%s: set schedulerName to %s", r.name, name)
	}
}

// writeInjectorSizes copies the annotations by which the pod rules sized injected sidecars.
func (r *role) writeInjectorSizes() {
	annotations := r.admitted.Pod.Annotations
	for _, key := range slices.Sorted(maps.Keys(annotations)) {
		i := slices.IndexFunc(r.admitted.Changes, func(c mutate.Change) bool { return c.Minor && strings.Contains(c.What, key+"=") })
		if i >= 0 {
			r.annotate(key, annotations[key], r.admitted.Changes[i].Cause)
		}
	}
}

// writeSidecarSizes fills in the amounts that the template's other containers lack. Spark sizes its own.
func (r *role) writeSidecarSizes(list string, admitted []corev1.Container) {
	for i, item := range listOf(r.podSpec()[list]) {
		container, _ := item.(object)
		if container == nil || i >= len(admitted) || list == "containers" && i == r.container {
			continue
		}
		sizes, _ := r.policy.Sidecar(admitted[i].Name)
		for j, name := range policy.SidecarResources {
			for _, side := range []struct {
				key     string
				amounts corev1.ResourceList
			}{{"requests", admitted[i].Resources.Requests}, {"limits", admitted[i].Resources.Limits}} {
				if amount, set := side.amounts[name]; set && find(container, "resources", side.key)[string(name)] == nil {
					ensure(container, "resources", side.key)[string(name)] = amount.String()
					r.app.changed(sizes[j].Source(), "%s: container %s: set %s.%s=%s", r.name, admitted[i].Name, side.key, name, &amount)
				}
			}
		}
	}
}
