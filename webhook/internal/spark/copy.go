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

// roleFields is the part of a kubeflow role that shapes its pods. Decoding into these
// types normalizes each value as the operator does, so that the copies equal its own.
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

// destination is where in a template a role's field belongs. As in the operator's
// webhook, a list is added to the template's and anything else replaces it.
type destination struct {
	key         string
	inContainer bool
}

var destinations = map[string]destination{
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

// These cannot be copied: Spark overwrites them in a template, or the pod
// would be invalid once the operator's webhook had added them again.
var (
	webhookOnlyRoleFields = []string{"configMaps", "memoryLimit", "ports", "terminationGracePeriodSeconds"}
	webhookOnlySpecFields = []string{"hadoopConfigMap", "sparkConfigMap"}
)

func isCopied(key string) bool {
	_, found := destinations[key]
	return found || slices.Contains([]string{gpuField, "nodeSelector", "sidecars", "initContainers"}, key)
}

// copyFields copies into the template the fields that the operator applies only through its webhook.
func (r *role) copyFields() {
	if !r.app.kind.kubeflow {
		return
	}
	r.copyGPU()
	values, _ := normalize(toUnstructured(r.fields)).(object)
	for _, key := range slices.Sorted(maps.Keys(destinations)) {
		if values[key] != nil {
			r.copyField(key, values[key])
		}
	}
	if r.fields.HostNetwork {
		r.podSpec()["dnsPolicy"] = string(corev1.DNSClusterFirstWithHostNet)
	}
	if len(r.fields.NodeSelector) > 0 {
		maps.Copy(ensureMap(r.podSpec(), "nodeSelector"), nestedMap(values, "nodeSelector"))
		r.copied = append(r.copied, "nodeSelector")
	}
	r.copyContainers("sidecars", "containers", r.fields.Sidecars)
	r.copyContainers("initContainers", "initContainers", r.fields.InitContainers)
	r.noteWebhookOnly()
}

func (r *role) copyGPU() {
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
		ensureMap(r.sparkContainer(), "resources", "limits")[string(gpu.Name)] = strconv.FormatInt(gpu.Quantity, 10)
		r.recordOrigin(r.limitPath(gpu.Name), at)
		r.copied = append(r.copied, gpuField)
	}
}

func (r *role) copyField(key string, value any) {
	to, into := destinations[key], r.podSpec()
	if to.inContainer {
		into = r.sparkContainer()
	}
	r.copied = append(r.copied, key)
	if items := listOf(value); items != nil {
		have := listOf(into[to.key])
		into[to.key] = append(have, missing(have, items)...)
		return
	}
	if into[to.key] != nil && !equivalent(into[to.key], value) {
		r.app.warnf("%s replaces the template's %s: keep one of the two", r.path.Child(key), to.key)
	}
	into[to.key] = value
}

// copyContainers copies sidecars or init containers. Like the operator's webhook, it skips
// those that the template has. It also skips those that mount a volume which only that webhook adds.
func (r *role) copyContainers(key, list string, containers []corev1.Container) {
	spec := r.podSpec()
	present, volumes := byName(listOf(spec[list])), byName(listOf(spec["volumes"]))
	for i, c := range containers {
		at, have := r.path.Child(key).Index(i), present[c.Name]
		switch {
		case have != nil && have["image"] == c.Image:
		case have != nil:
			r.app.warnf("%s has the name of another container, which makes the pod invalid if the operator's webhook is on: rename it", at)
		case slices.ContainsFunc(c.VolumeMounts, func(m corev1.VolumeMount) bool { return volumes[m.Name] == nil }):
			r.webhookOnly = slices.Compact(append(r.webhookOnly, key))
		default:
			r.recordOrigin(r.templatePath().Child("spec", list).Index(len(listOf(spec[list]))), at)
			spec[list] = append(listOf(spec[list]), normalize(toUnstructured(c)))
			r.copied = slices.Compact(append(r.copied, key))
		}
	}
}

func (r *role) noteWebhookOnly() {
	for _, key := range webhookOnlyRoleFields {
		if normalize(nestedMap(r.app.spec, string(r.name))[key]) != nil {
			r.webhookOnly = append(r.webhookOnly, key)
		}
	}
	// Spark's local directories reach the pod through its configuration.
	if slices.ContainsFunc(r.fields.VolumeMounts, func(m corev1.VolumeMount) bool { return !strings.HasPrefix(m.Name, "spark-local-dir-") }) {
		r.webhookOnly = append(r.webhookOnly, "volumeMounts")
	}
	for _, key := range webhookOnlySpecFields {
		if r.app.spec[key] != nil {
			r.webhookOnly = append(r.webhookOnly, key)
		}
	}
	exposed := map[roleName]string{driver: "exposeDriverMetrics", executor: "exposeExecutorMetrics"}[r.name]
	if monitoring := nestedMap(r.app.spec, "monitoring"); monitoring["prometheus"] != nil && monitoring[exposed] == true {
		r.webhookOnly = append(r.webhookOnly, "monitoring.prometheus")
	}
}
