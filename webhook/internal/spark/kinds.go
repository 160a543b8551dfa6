// Package spark rewrites Spark applications so that each role's share, GPU,
// tolerations and affinity reach its pods with no help from the operator's own
// webhook. It does no I/O.
//
// For each role it copies the fields that need that webhook into the pod template,
// predicts the pod, runs the pod rules on it, and writes their results into the
// template. The operator restarts an application whose spec changes. So each
// application keeps a record of its rewrite, from which a later update can tell
// whether the user's part has changed.
package spark

import (
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/gpuslice/gpuslice/webhook/internal/admit"
)

// kind says where one kind of application keeps its roles.
type kind struct {
	// spec is the path of the application's spec.
	spec []string
	// A role's key in the spec is its name plus roleSuffix. template is the key of its pod template.
	roleSuffix, template string
	// kubeflow is true if roles have pod fields of their own beside the template.
	kubeflow bool
	// scheduled is true if the spec is only copied, into an application for each run.
	scheduled bool
}

// Kinds returns the code that admits each kind of application, given the API groups that serve kubeflow's.
func Kinds(kubeflowGroups []string) map[schema.GroupKind]admit.Kind {
	kinds := map[schema.GroupKind]admit.Kind{}
	for _, group := range kubeflowGroups {
		kinds[schema.GroupKind{Group: group, Kind: "SparkApplication"}] = kind{spec: []string{"spec"}, template: "template", kubeflow: true}
		kinds[schema.GroupKind{Group: group, Kind: "ScheduledSparkApplication"}] = kind{
			spec: []string{"spec", "template"}, template: "template", kubeflow: true, scheduled: true,
		}
	}
	kinds[schema.GroupKind{Group: "spark.apache.org", Kind: "SparkApplication"}] = kind{
		spec: []string{"spec"}, roleSuffix: "Spec", template: "podTemplateSpec",
	}
	return kinds
}

func (k kind) specPath() *field.Path { return field.NewPath(k.spec[0], k.spec[1:]...) }

func (k kind) roleKey(name roleName) string { return string(name) + k.roleSuffix }

// roleName is a value of the spark-role label.
type roleName string

const (
	driver   roleName = "driver"
	executor roleName = "executor"
)

var roleNames = []roleName{driver, executor}

// container is the name that Spark gives the role's container, unless a template names it.
func (n roleName) container() string { return "spark-kubernetes-" + string(n) }

// conf is the key of one of the role's Kubernetes settings.
func (n roleName) conf(key string) string { return "spark.kubernetes." + string(n) + "." + key }
