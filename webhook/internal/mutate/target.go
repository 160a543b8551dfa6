package mutate

import (
	"slices"
	"strings"

	"github.com/gpuslice/gpuslice/api/share"
)

const defaultContainerAnnotation = "kubectl.kubernetes.io/default-container"

// sparkContainers lists the names that Spark gives its own container.
var sparkContainers = []string{"spark-kubernetes-driver", "spark-kubernetes-executor", "executor"}

// markAnnotated finds the containers for which the pod's share annotations are meant.
func (e *editor) markAnnotated() {
	if names, found := e.pod.Annotations[share.ContainerAnnotation]; found {
		for name := range strings.SplitSeq(names, ",") {
			if c := e.named(strings.TrimSpace(name), share.ContainerAnnotation); c != nil {
				c.annotated = true
			}
		}
		return
	}
	counting := false
	for _, c := range e.containers {
		c.annotated = e.count(c, share.ResourceNVIDIA).cards > 0
		counting = counting || c.annotated
	}
	if counting {
		return
	}
	if c := e.mainContainer(); c != nil {
		c.annotated = true
	}
}

// named returns the container that an annotation names, or refuses the annotation.
func (e *editor) named(name, annotation string) *container {
	c := e.byName[name]
	if c == nil {
		e.refuse(e.annotationPath(annotation), name, "the pod has no container of this name: name one of spec.containers or spec.initContainers")
	}
	return c
}

// mainContainer returns the container that does the pod's work.
func (e *editor) mainContainer() *container {
	apps := e.containers[len(e.pod.Spec.InitContainers):]
	_, spark := e.pod.Labels[sparkRoleLabel]
	for _, test := range []func(*container) bool{
		func(c *container) bool { return spark && isSparkContainer(c) },
		func(c *container) bool { return c.Name == e.pod.Annotations[defaultContainerAnnotation] },
		func(c *container) bool {
			_, sized := e.policy.Sidecar(c.Name)
			return !sized && !isKnownSidecar(c.Name)
		},
		// A glob such as "*" makes a sidecar of every container.
		func(c *container) bool { return !isKnownSidecar(c.Name) },
		func(*container) bool { return true },
	} {
		if i := slices.IndexFunc(apps, test); i >= 0 {
			return apps[i]
		}
	}
	e.refuse(e.root.Child("spec", "containers"), "", "the pod asks for a GPU and has no container: add one")
	return nil
}

// pinAnnotated writes the choice down, as what led to it may be gone by the
// next pass: nvidia.com/gpu is removed, and injectors add containers in front.
func (e *editor) pinAnnotated() {
	if _, found := e.pod.Annotations[share.ContainerAnnotation]; found {
		return
	}
	var names []string
	for _, c := range e.containers {
		if c.annotated {
			names = append(names, c.Name)
		}
	}
	if len(names) > 0 {
		e.setAnnotation(share.ContainerAnnotation, strings.Join(names, ","), "the share annotations apply there")
	}
}
