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
func (m *mutator) markAnnotated() {
	if names, found := m.pod.Annotations[share.ContainerAnnotation]; found {
		for name := range strings.SplitSeq(names, ",") {
			if c := m.named(strings.TrimSpace(name), share.ContainerAnnotation); c != nil {
				c.annotated = true
			}
		}
		return
	}
	for _, c := range m.containers {
		c.annotated = m.cardCount(c, share.ResourceNVIDIA).cards > 0
	}
	if !m.anyAnnotated() {
		m.markMainContainer()
	}
}

func (m *mutator) anyAnnotated() bool {
	return slices.ContainsFunc(m.containers, func(c *container) bool { return c.annotated })
}

// named returns the container that an annotation names, or refuses the annotation.
func (m *mutator) named(name, annotation string) *container {
	c := m.byName[name]
	if c == nil {
		m.refuse(m.annotationPath(annotation), name, "the pod has no container of this name: name one of spec.containers or spec.initContainers")
	}
	return c
}

// markMainContainer marks the container that does the pod's work: the first that passes the earliest test.
func (m *mutator) markMainContainer() {
	apps := m.containers[len(m.pod.Spec.InitContainers):]
	_, spark := m.pod.Labels[sparkRoleLabel]
	for _, test := range []func(*container) bool{
		func(c *container) bool { return spark && isSparkContainer(c) },
		func(c *container) bool { return c.Name == m.pod.Annotations[defaultContainerAnnotation] },
		func(c *container) bool {
			_, sized := m.policy.Sidecar(c.Name)
			return !sized && !isKnownSidecar(c.Name)
		},
		// A glob such as "*" makes a sidecar of every container.
		func(c *container) bool { return !isKnownSidecar(c.Name) },
		func(*container) bool { return true },
	} {
		if i := slices.IndexFunc(apps, test); i >= 0 {
			apps[i].annotated = true
			return
		}
	}
	m.refuse(m.root.Child("spec", "containers"), "", "the pod asks for a GPU and has no container: add one")
}

// recordAnnotated records the chosen containers in an annotation. The next pass could
// choose others, as nvidia.com/gpu is removed and injectors add containers in front.
func (m *mutator) recordAnnotated() {
	if _, found := m.pod.Annotations[share.ContainerAnnotation]; found {
		return
	}
	var names []string
	for _, c := range m.containers {
		if c.annotated {
			names = append(names, c.Name)
		}
	}
	if len(names) > 0 {
		m.setAnnotation(share.ContainerAnnotation, strings.Join(names, ","), "the share annotations apply there")
	}
}
