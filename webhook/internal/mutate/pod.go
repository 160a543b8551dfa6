// Package mutate holds the rules that turn a submitted pod into an admitted one:
// shares, dialects, device access, placement and sidecar sizes. It does no I/O.
//
// The rules are idempotent, and keep no "done" marker. Each records a Change only
// if it had to change the pod. So a second pass changes nothing, unless it has to
// repair what another webhook did in between.
package mutate

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/webhook/internal/policy"
)

// maxMessages bounds the warnings and the refusals of one pod, each.
const maxMessages = 20

// HandOver says how the cluster's containers get their cards.
type HandOver struct {
	// Mode is CDI or Env.
	Mode v1alpha1.HandOver `json:"mode"`
	// RuntimeClassName is the class of NVIDIA's container runtime, for Env. Empty means that it is the default runtime.
	RuntimeClassName string `json:"runtimeClassName"`
	// DeviceNames is how cards are named to that runtime: UUID or Qualified.
	DeviceNames share.DeviceNames `json:"deviceNames"`
}

// Result is what admission makes of a pod.
type Result struct {
	// Pod is the admitted pod. It is nil if there are Refusals.
	Pod *corev1.Pod
	// Limits is nil if no container has a share.
	Limits *share.Limits
	// GPU is true if a container has a share, or cards of NVIDIA's device plugin.
	GPU bool
	// Changes lists what this pass did.
	Changes  []Change
	Warnings []string
	Refusals field.ErrorList
}

// Pod applies the rules to a copy of pod. Messages name fields under root,
// which is nil for a pod and the template's path for a template.
func Pod(pod *corev1.Pod, root *field.Path, effective *policy.Effective, handOver HandOver) Result {
	m := newMutator(pod, root, effective, handOver)
	m.admit()
	for _, source := range effective.Ignored {
		m.warn("%s is invalid, and was ignored", source)
	}
	if effective.DryRun != nil && len(m.Refusals) == 0 {
		m.tryDryRunPolicies(pod)
	}
	if len(m.Refusals) == 0 {
		m.Pod = m.pod
	}
	return m.Result
}

// mutator holds the state of one pass over one pod.
type mutator struct {
	pod      *corev1.Pod
	root     *field.Path
	policy   *policy.Effective
	handOver HandOver
	// containers lists init containers first.
	containers []*container
	byName     map[string]*container
	// kaiDefault gets a KAI share that names no container. It is the first that is no injected sidecar.
	kaiDefault *container
	// dialects lists those that policy has turned on.
	dialects []*dialect
	// hasRivalResource is true if the pod can run only on another system's nodes, so that policy must give it no share.
	hasRivalResource bool
	// replacedScheduler is true if this pass took the pod from a scheduler other than the default.
	replacedScheduler bool
	// injected holds the sizes that this pass has given to injectors' sidecars.
	injected map[containerResource]requestLimit
	Result
}

type container struct {
	*corev1.Container
	// list and index locate it in the spec: list is "containers" or "initContainers".
	list  string
	index int

	requested requestedShare
	// wholeCards is true if the container stays with NVIDIA's device plugin.
	wholeCards bool
	// annotated is true if the pod's share annotations are meant for it.
	annotated bool
}

func newMutator(pod *corev1.Pod, root *field.Path, effective *policy.Effective, handOver HandOver) *mutator {
	m := &mutator{pod: pod.DeepCopy(), root: root, policy: effective, handOver: handOver, byName: map[string]*container{}}
	// No rule may depend on this record, nor on the room that it takes. It is written again if it still applies.
	delete(m.pod.Annotations, share.DryRunAnnotation)
	index := func(list string, containers []corev1.Container) {
		for i := range containers {
			c := &container{Container: &containers[i], list: list, index: i}
			m.containers = append(m.containers, c)
			m.byName[c.Name] = c
		}
	}
	index("initContainers", m.pod.Spec.InitContainers)
	index("containers", m.pod.Spec.Containers)
	return m
}

func (m *mutator) admit() {
	if m.applyRules(); len(m.Refusals) > 0 {
		return
	}
	m.mutateSparkPod()
	m.addWarnings()
	m.writeRecords()
}

func (m *mutator) applyRules() {
	m.readShares()
	if len(m.Refusals) > 0 {
		return
	}
	m.writeShares(resourcesOf)
	m.gatherLimits()
	m.setDeviceAccess()
	m.place()
	m.sizeSidecars()
}

func (m *mutator) warn(format string, args ...any) {
	if len(m.Warnings) > maxMessages {
		return
	}
	switch warning := oneLine(fmt.Sprintf(format, args...)); {
	case slices.Contains(m.Warnings, warning):
	case len(m.Warnings) == maxMessages:
		m.Warnings = append(m.Warnings, "there are more warnings: mend these to see the rest")
	default:
		m.Warnings = append(m.Warnings, warning)
	}
}

func (m *mutator) refuse(at *field.Path, value, format string, args ...any) {
	if len(m.Refusals) >= maxMessages {
		return
	}
	refusal := field.Invalid(at, oneLine(value), fmt.Sprintf(format, args...))
	if !slices.ContainsFunc(m.Refusals, func(r *field.Error) bool { return r.Field == refusal.Field }) {
		m.Refusals = append(m.Refusals, refusal)
	}
}

func (m *mutator) annotationPath(key string) *field.Path {
	return m.root.Child("metadata", "annotations").Key(key)
}

// resourcePath points at a container's limit, or at its request where it has only that.
func (m *mutator) resourcePath(c *container, name corev1.ResourceName) *field.Path {
	list := "limits"
	if _, limited := c.Resources.Limits[name]; !limited {
		list = "requests"
	}
	return m.resourcesPath(c).Child(list).Key(string(name))
}

func (m *mutator) resourcesPath(c *container) *field.Path {
	return m.root.Child("spec", c.list).Index(c.index).Child("resources")
}

// keysWhere returns the pod's annotation keys that pass the test, in order.
func (m *mutator) keysWhere(test func(key string) bool) []string {
	return keysWhere(m.pod.Annotations, test)
}

func keysWhere(labelsOrAnnotations map[string]string, test func(key string) bool) []string {
	var keys []string
	for key := range labelsOrAnnotations {
		if test(key) {
			keys = append(keys, key)
		}
	}
	slices.Sort(keys)
	return keys
}
