// Package mutate holds the rules that turn a submitted pod into an admitted one:
// shares, dialects, placement, sidecar sizes and the guard. It does no I/O.
//
// The rules have no "done" marker. Each makes something true of the pod and
// notes a Change only if it was not, so their output is a fixed point, and a
// later pass repairs what another webhook did in between.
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
	// RuntimeClassName is the class of NVIDIA's container runtime, for Env.
	RuntimeClassName string `json:"runtimeClassName"`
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
	e := newEditor(pod, root, effective, handOver)
	e.admit()
	for _, source := range effective.Ignored {
		e.warn("%s is invalid, and was ignored", source)
	}
	if effective.Trial != nil && len(e.Refusals) == 0 {
		trial := newEditor(pod, root, effective.Trial, handOver)
		trial.admit()
		e.foretell(trial.Result)
	}
	if len(e.Refusals) == 0 {
		e.Pod = e.pod
	}
	return e.Result
}

// editor is one pass over one pod.
type editor struct {
	pod      *corev1.Pod
	root     *field.Path
	policy   *policy.Effective
	handOver HandOver
	// containers lists init containers first.
	containers []*container
	byName     map[string]*container
	// first caches kaiFirst.
	first *container
	// dialects lists those that policy has turned on.
	dialects []*dialect
	Result
}

type container struct {
	*corev1.Container
	list  string
	index int

	ask ask
	// wholeCards is true if the container stays with NVIDIA's device plugin.
	wholeCards bool
	// annotated is true if the pod's share annotations are meant for it.
	annotated bool
}

func newEditor(pod *corev1.Pod, root *field.Path, effective *policy.Effective, handOver HandOver) *editor {
	e := &editor{pod: pod.DeepCopy(), root: root, policy: effective, handOver: handOver, byName: map[string]*container{}}
	index := func(list string, containers []corev1.Container) {
		for i := range containers {
			c := &container{Container: &containers[i], list: list, index: i}
			e.containers = append(e.containers, c)
			e.byName[c.Name] = c
		}
	}
	index("initContainers", e.pod.Spec.InitContainers)
	index("containers", e.pod.Spec.Containers)
	return e
}

func (e *editor) admit() {
	e.readShares()
	if len(e.Refusals) > 0 {
		return
	}
	e.writeShares()
	e.guard()
	e.place()
	e.sizeSidecars()
	e.finishSpark()
	e.advise()
	e.writeRecords()
}

// foretell warns of what the policies on dry run would add.
func (e *editor) foretell(trial Result) {
	for _, refusal := range trial.Refusals {
		e.warn("dry run, would be refused: %v", refusal)
	}
	if len(trial.Refusals) > 0 {
		return
	}
	made := make(map[Change]bool, len(e.Changes))
	for _, change := range e.Changes {
		made[change] = true
	}
	for _, change := range trial.Changes {
		if !made[change] {
			e.warn("dry run, would change: %s", change)
		}
	}
}

func (e *editor) warn(format string, args ...any) {
	if len(e.Warnings) >= maxMessages {
		return
	}
	if warning := oneLine(fmt.Sprintf(format, args...)); !slices.Contains(e.Warnings, warning) {
		e.Warnings = append(e.Warnings, warning)
	}
}

func (e *editor) refuse(at *field.Path, value, format string, args ...any) {
	if len(e.Refusals) >= maxMessages {
		return
	}
	refusal := field.Invalid(at, oneLine(value), fmt.Sprintf(format, args...))
	if !slices.ContainsFunc(e.Refusals, func(r *field.Error) bool { return r.Field == refusal.Field }) {
		e.Refusals = append(e.Refusals, refusal)
	}
}

func (e *editor) annotationPath(key string) *field.Path {
	return e.root.Child("metadata", "annotations").Key(key)
}

// resourcePath points at a container's limit, or at its request where it has only that.
func (e *editor) resourcePath(c *container, name corev1.ResourceName) *field.Path {
	list := "limits"
	if _, limited := c.Resources.Limits[name]; !limited {
		list = "requests"
	}
	return e.resourcesPath(c).Child(list).Key(string(name))
}

func (e *editor) resourcesPath(c *container) *field.Path {
	return e.root.Child("spec", c.list).Index(c.index).Child("resources")
}

// annotate sets a pod annotation, and reports whether that changed it.
func (e *editor) annotate(key, value string) bool {
	if old, found := e.pod.Annotations[key]; found && old == value {
		return false
	}
	if e.pod.Annotations == nil {
		e.pod.Annotations = map[string]string{}
	}
	e.pod.Annotations[key] = value
	return true
}

// keysWhere returns the pod's annotation keys that pass the test, in order.
func (e *editor) keysWhere(test func(key string) bool) []string {
	var keys []string
	for key := range e.pod.Annotations {
		if test(key) {
			keys = append(keys, key)
		}
	}
	slices.Sort(keys)
	return keys
}
