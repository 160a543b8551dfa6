package mutate

import (
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/gpuslice/gpuslice/webhook/internal/policy"
)

// injector is a webhook that adds a sidecar, and sizes it by pod annotations.
type injector struct {
	// containers lists what the annotations size. Policy is looked up by the first.
	containers []string
	// injects reports whether the pod asks for the sidecar.
	injects func(pod *corev1.Pod) bool
	// unmistakable is true if only the injector makes a container of that name,
	// which then gives away an injection that the namespace asked for.
	unmistakable bool
	// declared reports whether the user wrote the container's resources.
	declared func(pod *corev1.Pod, c *corev1.Container) bool
	// knobs follows policy.SidecarResources.
	knobs [len(policy.SidecarResources)]knob
	// mirrors is true if a lone request becomes the limit too, so that "no
	// limit" has to be written, as "0".
	mirrors bool
	// independent is true if a lone limit leaves the default request in force.
	independent bool
	// allOrNothing is true if any one annotation drops every default.
	allOrNothing bool
}

// knob is the pair of annotations for one resource, and what the injector ships as their defaults.
type knob struct {
	requestKey, limitKey string
	stock                pair
}

func knobOf(requestKey, limitKey, request, limit string) knob {
	parse := func(text string) *resource.Quantity {
		if text == "" {
			return nil
		}
		return new(resource.MustParse(text))
	}
	return knob{requestKey, limitKey, pair{parse(request), parse(limit)}}
}

var injectors = []*injector{{
	containers: []string{"gke-gcsfuse-sidecar"},
	injects:    annotated("gke-gcsfuse/volumes", "true"),
	mirrors:    true,
	knobs: [...]knob{
		knobOf("gke-gcsfuse/cpu-request", "gke-gcsfuse/cpu-limit", "250m", ""),
		knobOf("gke-gcsfuse/memory-request", "gke-gcsfuse/memory-limit", "256Mi", ""),
		knobOf("gke-gcsfuse/ephemeral-storage-request", "gke-gcsfuse/ephemeral-storage-limit", "5Gi", ""),
	},
}, {
	containers: []string{"gke-gcsfuse-metadata-prefetch"},
	injects:    annotated("gke-gcsfuse/volumes", "true"),
	mirrors:    true,
	knobs: [...]knob{
		knobOf("gke-gcsfuse/metadata-prefetch-cpu-request", "gke-gcsfuse/metadata-prefetch-cpu-limit", "10m", "50m"),
		knobOf("gke-gcsfuse/metadata-prefetch-memory-request", "gke-gcsfuse/metadata-prefetch-memory-limit", "10Mi", "250Mi"),
		knobOf("gke-gcsfuse/metadata-prefetch-ephemeral-storage-request", "gke-gcsfuse/metadata-prefetch-ephemeral-storage-limit", "10Mi", ""),
	},
}, {
	containers: []string{"istio-proxy", "istio-init", "istio-validation"},
	injects: func(pod *corev1.Pod) bool {
		const key = "sidecar.istio.io/inject"
		return pod.Labels[key] == "true" || pod.Annotations[key] == "true" || pod.Labels["istio.io/rev"] != "" && pod.Labels[key] != "false"
	},
	unmistakable: true,
	declared: func(pod *corev1.Pod, c *corev1.Container) bool {
		return c.Image == "auto" || strings.Contains(pod.Annotations["proxy.istio.io/overrides"], `"limits"`) ||
			strings.Contains(pod.Annotations["proxy.istio.io/overrides"], `"requests"`)
	},
	allOrNothing: true,
	knobs: [...]knob{
		knobOf("sidecar.istio.io/proxyCPU", "sidecar.istio.io/proxyCPULimit", "100m", "2"),
		knobOf("sidecar.istio.io/proxyMemory", "sidecar.istio.io/proxyMemoryLimit", "128Mi", "1Gi"),
		{},
	},
}, {
	containers:   []string{"linkerd-proxy", "linkerd-init"},
	injects:      annotated("linkerd.io/inject", "enabled", "ingress"),
	unmistakable: true,
	knobs: [...]knob{
		knobOf("config.linkerd.io/proxy-cpu-request", "config.linkerd.io/proxy-cpu-limit", "", ""),
		knobOf("config.linkerd.io/proxy-memory-request", "config.linkerd.io/proxy-memory-limit", "", ""),
		knobOf("config.linkerd.io/proxy-ephemeral-storage-request", "config.linkerd.io/proxy-ephemeral-storage-limit", "", ""),
	},
}, {
	containers:  []string{"vault-agent", "vault-agent-init"},
	injects:     annotated("vault.hashicorp.com/agent-inject", "true"),
	independent: true,
	knobs: [...]knob{
		knobOf("vault.hashicorp.com/agent-requests-cpu", "vault.hashicorp.com/agent-limits-cpu", "250m", "500m"),
		knobOf("vault.hashicorp.com/agent-requests-mem", "vault.hashicorp.com/agent-limits-mem", "64Mi", "128Mi"),
		knobOf("vault.hashicorp.com/agent-requests-ephemeral", "vault.hashicorp.com/agent-limits-ephemeral", "", ""),
	},
}}

func annotated(key string, values ...string) func(*corev1.Pod) bool {
	return func(pod *corev1.Pod) bool { return slices.Contains(values, strings.ToLower(pod.Annotations[key])) }
}

func isKnownSidecar(name string) bool {
	return slices.ContainsFunc(injectors, func(in *injector) bool { return slices.Contains(in.containers, name) })
}

// active reports whether the injector has run on the pod, or will.
func (in *injector) active(e *editor) bool {
	if in.injects(e.pod) {
		return true
	}
	return in.unmistakable && (e.byName[in.containers[0]] != nil || slices.ContainsFunc(in.knobs[:], func(k knob) bool {
		return e.pod.Annotations[k.requestKey] != "" || e.pod.Annotations[k.limitKey] != ""
	}))
}

// fallback returns what the sidecar would get with no policy: what it has, if it is already there.
func (in *injector) fallback(k knob, user, present pair) pair {
	stock := k.stock
	if limited(user.limit) && !in.independent {
		stock.request = user.limit
	}
	if user.request != nil && in.mirrors {
		stock.limit = user.request
	}
	return present.or(stock)
}
