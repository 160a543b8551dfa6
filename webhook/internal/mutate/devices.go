package mutate

import (
	"encoding/json"
	"reflect"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/yaml"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/api/v1alpha1"
)

const (
	visibleDevicesEnv = "NVIDIA_VISIBLE_DEVICES"
	memoryMiBEnv      = "GPUSLICE_MEMORY_MIB"
	memoryFractionEnv = "GPUSLICE_MEMORY_FRACTION"

	// requiredPlugins is an annotation that lists NRI plugins. If the runtime's NRI
	// validator is on, it refuses to create a container that they have not seen.
	requiredPlugins = "required-plugins.noderesource.dev"
)

// noDevices makes NVIDIA's runtime leave a container alone, whatever its image says.
var noDevices = corev1.EnvVar{Name: visibleDevicesEnv, Value: "void"}

// setDeviceAccess gives each share container access to its cards, and hides all cards from the other containers.
func (m *mutator) setDeviceAccess() {
	hideCards := m.Limits != nil || !m.GPU && slices.ContainsFunc(m.containers, func(c *container) bool { return c.requested.isSet() })
	for _, c := range m.containers {
		switch {
		case c.requested.Cards > 0:
			m.setEnv(c, "it has a share", m.shareEnv(c)...)
		case c.requested.isSet() || hideCards:
			m.setEnv(c, "it has no share, so it sees no card", noDevices)
		}
	}
	if m.Limits == nil {
		return
	}
	for _, key := range m.keysWhere(injectsDevices) {
		m.refuse(m.annotationPath(key), m.pod.Annotations[key], "this would add cards beside the pod's share: remove it")
	}
	if m.handOver.Mode == v1alpha1.HandOverEnv {
		m.setRuntimeClass()
		return
	}
	for _, c := range m.Limits.Containers {
		m.requirePlugin(c.Name)
	}
}

func injectsDevices(key string) bool { return strings.HasPrefix(key, "nvidia.cdi.k8s.io/") }

func (m *mutator) shareEnv(c *container) []corev1.EnvVar {
	devices := noDevices
	if m.handOver.Mode == v1alpha1.HandOverEnv {
		names := m.handOver.DeviceNames.For(ptr.Deref(m.pod.Spec.RuntimeClassName, m.handOver.RuntimeClassName))
		devices = fromAnnotation(visibleDevicesEnv, names.Annotation(c.Name))
	}
	env := []corev1.EnvVar{
		devices,
		fromAnnotation(memoryMiBEnv, share.MemoryMiBPrefix+c.Name),
		fromAnnotation(memoryFractionEnv, share.MemoryFractionPrefix+c.Name),
	}
	if c.requested.MemoryFraction == percent(100) {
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
func (m *mutator) setEnv(c *container, cause string, wanted ...corev1.EnvVar) {
	var added []corev1.EnvVar
	var names []string
	for _, want := range wanted {
		if !hasEnv(c.Env, want.Name) {
			added, names = append(added, want), append(names, want.Name)
			continue
		}
		for i, have := range c.Env {
			if have.Name != want.Name || reflect.DeepEqual(have, want) {
				continue
			}
			c.Env[i] = want
			m.change(cause, "container %s: replaced variable %s=%s", c.Name, have.Name, have.Value)
			if have.ValueFrom == nil && !reflect.DeepEqual(have, noDevices) {
				m.warn("container %s: %s=%s was replaced, as gpuslice sets it", c.Name, have.Name, truncate(have.Value, 64))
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
	m.change(cause, "container %s: set %s", c.Name, strings.Join(names, ", "))
}

func (m *mutator) setRuntimeClass() {
	want := m.handOver.RuntimeClassName
	switch have := m.pod.Spec.RuntimeClassName; {
	case have == nil && want == "":
	case want == "":
		m.warn("runtimeClassName is %s: the pod gets no card unless that class runs NVIDIA's runtime, as the default one does", *have)
	case have == nil:
		m.pod.Spec.RuntimeClassName = &want
		m.change("cards are handed over by NVIDIA's runtime", "set runtimeClassName to %s", want)
	case *have != want:
		m.warn("runtimeClassName is %s, not %s: the pod gets no card unless that class runs NVIDIA's runtime too", *have, want)
	}
}

func (m *mutator) requirePlugin(name string) {
	key := requiredPlugins + "/container." + name
	if len("container."+name) > 63 {
		// The name is too long for a key of its own.
		key = requiredPlugins + "/pod"
	}
	if m.pod.Annotations[key] == `["`+share.NRIPlugin+`"]` {
		return
	}
	var plugins []string
	// The runtime reads only the first of these that is there.
	for _, from := range []string{key, requiredPlugins + "/pod", requiredPlugins} {
		if text, found := m.pod.Annotations[from]; found {
			if len(text) > maxLine || yaml.Unmarshal([]byte(text), &plugins) != nil {
				m.refuse(m.annotationPath(from), text, `write a short list of NRI plugins, such as ["mine"]`)
				return
			}
			break
		}
	}
	if !slices.Contains(plugins, share.NRIPlugin) {
		text, _ := json.Marshal(append(plugins, share.NRIPlugin)) // Strings always marshal.
		m.setAnnotation(key, string(text), "the node agent hands over the card")
	}
}

// EphemeralContainers hides the cards from the ephemeral containers that an
// update adds to a share pod. Those that exist can no longer be changed.
func EphemeralContainers(pod, old *corev1.Pod) Result {
	m := &mutator{pod: pod.DeepCopy()}
	m.Pod = m.pod
	if _, shared := old.Annotations[share.LimitsAnnotation]; !shared {
		return m.Result
	}
	existing := map[string]bool{}
	for i := range old.Spec.EphemeralContainers {
		existing[old.Spec.EphemeralContainers[i].Name] = true
	}
	for i := range m.pod.Spec.EphemeralContainers {
		if common := &m.pod.Spec.EphemeralContainers[i].EphemeralContainerCommon; !existing[common.Name] {
			m.setEnv(&container{Container: (*corev1.Container)(common)}, "it has no share, so it sees no card", noDevices)
			m.warn("container %s has no share, so it sees no card", common.Name)
		}
	}
	return m.Result
}
