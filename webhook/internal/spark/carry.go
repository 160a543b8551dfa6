package spark

import (
	"maps"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"
)

// roleFields is the part of a kubeflow role that shapes its pods. Going through
// these types gives each copy the spelling that the operator would give it.
type roleFields struct {
	Annotations map[string]string `json:"annotations,omitempty"`
	Labels      map[string]string `json:"labels,omitempty"`
	GPU         *gpuBlock         `json:"gpu,omitempty"`

	Affinity              *corev1.Affinity           `json:"affinity,omitempty"`
	DNSConfig             *corev1.PodDNSConfig       `json:"dnsConfig,omitempty"`
	Env                   []corev1.EnvVar            `json:"env,omitempty"`
	EnvFrom               []corev1.EnvFromSource     `json:"envFrom,omitempty"`
	HostAliases           []corev1.HostAlias         `json:"hostAliases,omitempty"`
	HostNetwork           bool                       `json:"hostNetwork,omitempty"`
	InitContainers        []corev1.Container         `json:"initContainers,omitempty"`
	Lifecycle             *corev1.Lifecycle          `json:"lifecycle,omitempty"`
	NodeSelector          map[string]string          `json:"nodeSelector,omitempty"`
	PodSecurityContext    *corev1.PodSecurityContext `json:"podSecurityContext,omitempty"`
	PriorityClassName     string                     `json:"priorityClassName,omitempty"`
	SchedulerName         string                     `json:"schedulerName,omitempty"`
	SecurityContext       *corev1.SecurityContext    `json:"securityContext,omitempty"`
	ShareProcessNamespace bool                       `json:"shareProcessNamespace,omitempty"`
	Sidecars              []corev1.Container         `json:"sidecars,omitempty"`
	Tolerations           []corev1.Toleration        `json:"tolerations,omitempty"`

	VolumeMounts []corev1.VolumeMount `json:"volumeMounts,omitempty"`
}

type gpuBlock struct {
	Name     corev1.ResourceName `json:"name"`
	Quantity int64               `json:"quantity"`
}

const gpuField = "gpu"

// route is where in a template a role's field belongs. As in the operator's
// webhook, a list is added to the template's and anything else replaces it.
type route struct {
	key         string
	inContainer bool
}

var routes = map[string]route{
	"affinity":              {key: "affinity"},
	"dnsConfig":             {key: "dnsConfig"},
	"env":                   {key: "env", inContainer: true},
	"envFrom":               {key: "envFrom", inContainer: true},
	"hostAliases":           {key: "hostAliases"},
	"hostNetwork":           {key: "hostNetwork"},
	"lifecycle":             {key: "lifecycle", inContainer: true},
	"podSecurityContext":    {key: "securityContext"},
	"priorityClassName":     {key: "priorityClassName"},
	"schedulerName":         {key: "schedulerName"},
	"securityContext":       {key: "securityContext", inContainer: true},
	"shareProcessNamespace": {key: "shareProcessNamespace"},
	"tolerations":           {key: "tolerations"},
}

// These cannot be carried: Spark overwrites them in a template, or the pod
// would be invalid once the operator's webhook had added them again.
var (
	strandedRoleFields = []string{"configMaps", "memoryLimit", "ports", "terminationGracePeriodSeconds"}
	strandedSpecFields = []string{"hadoopConfigMap", "sparkConfigMap"}
)

func isCarried(key string) bool {
	_, routed := routes[key]
	return routed || slices.Contains([]string{gpuField, "nodeSelector", "sidecars", "initContainers"}, key)
}

// carry copies into the draft the fields that the operator applies only through its webhook.
func (r *role) carry() {
	if !r.app.kind.kubeflow {
		return
	}
	r.carryGPU()
	values, _ := essence(treeOf(r.fields)).(object)
	for _, key := range slices.Sorted(maps.Keys(routes)) {
		if values[key] != nil {
			r.carryField(key, values[key])
		}
	}
	if r.fields.HostNetwork {
		r.podSpec()["dnsPolicy"] = string(corev1.DNSClusterFirstWithHostNet)
	}
	if len(r.fields.NodeSelector) > 0 {
		maps.Copy(ensure(r.podSpec(), "nodeSelector"), find(values, "nodeSelector"))
		r.carried = append(r.carried, "nodeSelector")
	}
	r.carryContainers("sidecars", "containers", r.fields.Sidecars)
	r.carryContainers("initContainers", "initContainers", r.fields.InitContainers)
	r.noteStranded()
}

func (r *role) carryGPU() {
	gpu, at := r.fields.GPU, r.path.Child(gpuField)
	switch {
	case gpu == nil:
	case gpu.Quantity == 0:
		r.app.warnf("%s is 0, so the operator skips this block: remove it, or write 1", at.Child("quantity"))
	case gpu.Quantity < 0:
		r.app.refuse(field.Invalid(at.Child("quantity"), gpu.Quantity, "the operator would skip this block: write a number of cards, such as 1"))
	case gpu.Name == "":
		r.app.refuse(field.Required(at.Child("name"), "the operator would skip this block: write nvidia.com/gpu"))
	case !strings.Contains(string(gpu.Name), "/") || len(validation.IsQualifiedName(string(gpu.Name))) > 0:
		r.app.refuse(field.Invalid(at.Child("name"), gpu.Name, "write the name of a resource, such as nvidia.com/gpu"))
	default:
		ensure(r.sparkContainer(), "resources", "limits")[string(gpu.Name)] = strconv.FormatInt(gpu.Quantity, 10)
		r.cameFrom(r.limitPath(gpu.Name), at)
		r.carried = append(r.carried, gpuField)
	}
}

func (r *role) carryField(key string, value any) {
	to, into := routes[key], r.podSpec()
	if to.inContainer {
		into = r.sparkContainer()
	}
	r.carried = append(r.carried, key)
	if items := listOf(value); items != nil {
		have := listOf(into[to.key])
		into[to.key] = append(have, missing(have, items)...)
		return
	}
	if into[to.key] != nil && !same(into[to.key], value) {
		r.app.warnf("%s replaces the template's %s: keep one of the two", r.path.Child(key), to.key)
	}
	into[to.key] = value
}

// carryContainers leaves out those that the template has already, as the
// operator's webhook does, and those that mount a volume which only that webhook adds.
func (r *role) carryContainers(key, list string, containers []corev1.Container) {
	spec := r.podSpec()
	present, volumes := byName(listOf(spec[list])), byName(listOf(spec["volumes"]))
	for i, c := range containers {
		at, have := r.path.Child(key).Index(i), present[c.Name]
		switch {
		case have != nil && have["image"] == c.Image:
		case have != nil:
			r.app.warnf("%s has the name of another container, which makes the pod invalid if the operator's webhook is on: rename it", at)
		case slices.ContainsFunc(c.VolumeMounts, func(m corev1.VolumeMount) bool { return volumes[m.Name] == nil }):
			r.stranded = appendOnce(r.stranded, key)
		default:
			r.cameFrom(r.templatePath().Child("spec", list).Index(len(listOf(spec[list]))), at)
			spec[list] = append(listOf(spec[list]), essence(treeOf(c)))
			r.carried = appendOnce(r.carried, key)
		}
	}
}

func (r *role) noteStranded() {
	for _, key := range strandedRoleFields {
		if essence(find(r.app.spec, string(r.name))[key]) != nil {
			r.stranded = append(r.stranded, key)
		}
	}
	// Spark's local directories reach the pod through its configuration.
	if slices.ContainsFunc(r.fields.VolumeMounts, func(m corev1.VolumeMount) bool { return !strings.HasPrefix(m.Name, "spark-local-dir-") }) {
		r.stranded = append(r.stranded, "volumeMounts")
	}
	for _, key := range strandedSpecFields {
		if r.app.spec[key] != nil {
			r.stranded = append(r.stranded, key)
		}
	}
	exposed := map[roleName]string{driver: "exposeDriverMetrics", executor: "exposeExecutorMetrics"}[r.name]
	if monitoring := find(r.app.spec, "monitoring"); monitoring["prometheus"] != nil && monitoring[exposed] == true {
		r.stranded = append(r.stranded, "monitoring.prometheus")
	}
}

func appendOnce(keys []string, key string) []string {
	if slices.Contains(keys, key) {
		return keys
	}
	return append(keys, key)
}
