package share

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func amountOf(name corev1.ResourceName, amount string) corev1.ResourceList {
	return corev1.ResourceList{name: resource.MustParse(amount)}
}

func TestRequested(t *testing.T) {
	for name, tc := range map[string]struct {
		annotations map[string]string
		app, init   corev1.ResourceRequirements
		want        bool
	}{
		"nothing":                           {},
		"a fraction":                        {annotations: map[string]string{GPUAnnotation: "1/4"}, want: true},
		"memory as an annotation":           {annotations: map[string]string{string(ResourceMemory): "1Gi"}, want: true},
		"an annotation that cannot be read": {annotations: map[string]string{GPUAnnotation: "half"}, want: true},
		"a fraction of zero":                {annotations: map[string]string{GPUAnnotation: "0.0%"}},
		"models alone":                      {annotations: map[string]string{ModelsAnnotation: "T4"}},
		"a limit":                           {app: corev1.ResourceRequirements{Limits: amountOf(ResourceCompute, "25")}, want: true},
		"a request of an init container":    {init: corev1.ResourceRequirements{Requests: amountOf(ResourceMemory, "1Gi")}, want: true},
		"a limit of zero":                   {app: corev1.ResourceRequirements{Limits: amountOf(ResourceCards, "0")}},
		"NVIDIA's whole card":               {app: corev1.ResourceRequirements{Limits: amountOf(ResourceNVIDIA, "1")}},
	} {
		pod := &corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{Annotations: tc.annotations},
			Spec:       corev1.PodSpec{InitContainers: []corev1.Container{{Resources: tc.init}}, Containers: []corev1.Container{{Resources: tc.app}}},
		}
		if got := Requested(pod); got != tc.want {
			t.Errorf("%s: got %v, want %v", name, got, tc.want)
		}
	}
}

func TestDevicePluginResource(t *testing.T) {
	for name, tc := range map[string]struct {
		list corev1.ResourceList
		want corev1.ResourceName
	}{
		"whole cards":             {amountOf("nvidia.com/gpu", "2"), "nvidia.com/gpu"},
		"time slices":             {amountOf("nvidia.com/gpu.shared", "8"), "nvidia.com/gpu.shared"},
		"a plugin that has left":  {amountOf("nvidia.com/gpu", "0"), ""},
		"gpuslice's own resource": {amountOf(ResourceCompute, "100"), ""},
	} {
		if got, found := DevicePluginResource(tc.list); got != tc.want || found != (tc.want != "") {
			t.Errorf("%s: got %q, %v, want %q", name, got, found, tc.want)
		}
	}
}
