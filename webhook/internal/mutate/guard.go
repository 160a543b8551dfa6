package mutate

import (
	"encoding/json"
	"reflect"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/api/v1alpha1"
)

const (
	visibleDevicesEnv = "NVIDIA_VISIBLE_DEVICES"
	memoryMiBEnv      = "GPUSLICE_MEMORY_MIB"
	memoryFractionEnv = "GPUSLICE_MEMORY_FRACTION"

	// requiredPlugins has the runtime's NRI validator, where it is on, refuse to
	// create a container that the listed plugins have not seen.
	requiredPlugins = "required-plugins.noderesource.dev"
)

// noDevices makes NVIDIA's runtime leave a container alone, whatever its image says.
var noDevices = corev1.EnvVar{Name: visibleDevicesEnv, Value: "void"}

// guard gives each share container its route to its cards, and closes it to the others.
func (e *editor) guard() {
	closed := e.Limits != nil || !e.GPU && slices.ContainsFunc(e.containers, func(c *container) bool { return c.ask.made() })
	for _, c := range e.containers {
		switch {
		case c.ask.Cards > 0:
			e.setEnv(c, "it has a share", e.shareEnv(c)...)
		case c.ask.made() || closed:
			e.setEnv(c, "it has no share, so it sees no card", noDevices)
		}
	}
	if e.Limits == nil {
		return
	}
	for _, key := range e.keysWhere(injectsDevices) {
		e.refuse(e.annotationPath(key), e.pod.Annotations[key], "this would add cards beside the pod's share: remove it")
	}
	if e.handOver.Mode == v1alpha1.HandOverEnv {
		e.setRuntimeClass()
		return
	}
	for _, c := range e.Limits.Containers {
		e.requirePlugin(c.Name)
	}
}

func injectsDevices(key string) bool { return strings.HasPrefix(key, "nvidia.cdi.k8s.io/") }

func (e *editor) shareEnv(c *container) []corev1.EnvVar {
	devices := noDevices
	if e.handOver.Mode == v1alpha1.HandOverEnv {
		devices = fromAnnotation(visibleDevicesEnv, share.DevicesPrefix+c.Name)
	}
	env := []corev1.EnvVar{
		devices,
		fromAnnotation(memoryMiBEnv, share.MemoryMiBPrefix+c.Name),
		fromAnnotation(memoryFractionEnv, share.MemoryFractionPrefix+c.Name),
	}
	if c.ask.MemoryFraction == percent(100) {
		return env
	}
	// Left alone, TensorFlow and JAX each take most of the card as they start.
	if !hasEnv(c.Env, "TF_FORCE_GPU_ALLOW_GROWTH") {
		env = append(env, corev1.EnvVar{Name: "TF_FORCE_GPU_ALLOW_GROWTH", Value: "true"})
	}
	if !hasEnv(c.Env, "XLA_PYTHON_CLIENT_PREALLOCATE", "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION") {
		env = append(env, corev1.EnvVar{Name: "XLA_PYTHON_CLIENT_PREALLOCATE", Value: "false"})
	}
	return env
}

func fromAnnotation(name, key string) corev1.EnvVar {
	return corev1.EnvVar{Name: name, ValueFrom: &corev1.EnvVarSource{
		FieldRef: &corev1.ObjectFieldSelector{APIVersion: "v1", FieldPath: "metadata.annotations['" + key + "']"},
	}}
}

func hasEnv(env []corev1.EnvVar, names ...string) bool {
	return slices.ContainsFunc(env, func(v corev1.EnvVar) bool { return slices.Contains(names, v.Name) })
}

// setEnv overwrites each variable wherever it stands, and puts new ones first,
// so that the user's own can refer to them.
func (e *editor) setEnv(c *container, cause string, wanted ...corev1.EnvVar) {
	var added []corev1.EnvVar
	var names []string
	for _, want := range wanted {
		if !hasEnv(c.Env, want.Name) {
			added, names = append(added, want), append(names, want.Name)
			continue
		}
		for i, have := range c.Env {
			if have.Name != want.Name || sameEnv(have, want) {
				continue
			}
			c.Env[i] = want
			e.change(cause, "container %s: replaced variable %s=%s", c.Name, have.Name, have.Value)
			if have.ValueFrom == nil && !sameEnv(have, noDevices) {
				e.warn("container %s: %s=%s was replaced, as gpuslice sets it", c.Name, have.Name, cut(have.Value, 64))
			}
		}
	}
	if len(added) == 0 {
		return
	}
	c.Env = append(added, c.Env...)
	if len(added) == 1 && added[0].ValueFrom == nil {
		names[0] += "=" + added[0].Value
	}
	e.change(cause, "container %s: set %s", c.Name, strings.Join(names, ", "))
}

func sameEnv(a, b corev1.EnvVar) bool {
	if a.ValueFrom == nil || b.ValueFrom == nil {
		return a == b
	}
	return a.Name == b.Name && a.Value == b.Value && reflect.DeepEqual(a.ValueFrom, b.ValueFrom)
}

func (e *editor) setRuntimeClass() {
	want := e.handOver.RuntimeClassName
	switch have := e.pod.Spec.RuntimeClassName; {
	case have == nil:
		e.pod.Spec.RuntimeClassName = &want
		e.change("cards are handed over by NVIDIA's runtime", "set runtimeClassName to %s", want)
	case *have != want:
		e.warn("runtimeClassName is %s, not %s: the pod gets no card unless that class runs NVIDIA's runtime too", *have, want)
	}
}

func (e *editor) requirePlugin(name string) {
	key := requiredPlugins + "/container." + name
	if len("container."+name) > 63 {
		// The name is too long for a key of its own.
		key = requiredPlugins + "/pod"
	}
	if e.pod.Annotations[key] == `["`+share.NRIPlugin+`"]` {
		return
	}
	var plugins []string
	// The runtime reads only the first of these that is there.
	for _, from := range []string{key, requiredPlugins + "/pod", requiredPlugins} {
		if text, found := e.pod.Annotations[from]; found {
			if len(text) > maxLine || yaml.Unmarshal([]byte(text), &plugins) != nil {
				e.refuse(e.annotationPath(from), text, `write a short list of NRI plugins, such as ["mine"]`)
				return
			}
			break
		}
	}
	if !slices.Contains(plugins, share.NRIPlugin) {
		text, _ := json.Marshal(append(plugins, share.NRIPlugin)) // Strings always marshal.
		e.setAnnotation(key, string(text), "the node agent hands over the card")
	}
}

// EphemeralContainers hides the cards from the ephemeral containers that an
// update adds to a share pod. Those that exist can no longer be changed.
func EphemeralContainers(pod, old *corev1.Pod) Result {
	e := &editor{pod: pod.DeepCopy()}
	e.Pod = e.pod
	if _, shared := old.Annotations[share.LimitsAnnotation]; !shared {
		return e.Result
	}
	existing := map[string]bool{}
	for i := range old.Spec.EphemeralContainers {
		existing[old.Spec.EphemeralContainers[i].Name] = true
	}
	for i := range e.pod.Spec.EphemeralContainers {
		if common := &e.pod.Spec.EphemeralContainers[i].EphemeralContainerCommon; !existing[common.Name] {
			e.setEnv(&container{Container: (*corev1.Container)(common)}, "it has no share, so it sees no card", noDevices)
			e.warn("container %s has no share, so it sees no card", common.Name)
		}
	}
	return e.Result
}
