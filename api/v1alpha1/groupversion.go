// Package v1alpha1 holds the kinds of the gpuslice.dev API group: GPUPolicy and GPUQuota,
// which admins write, and GPUNode, which the node agent publishes.
//
// +kubebuilder:object:generate=true
// +groupName=gpuslice.dev
package v1alpha1

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

// GroupVersion names this API.
var GroupVersion = schema.GroupVersion{Group: "gpuslice.dev", Version: "v1alpha1"}

var schemeBuilder = runtime.NewSchemeBuilder(func(s *runtime.Scheme) error {
	metav1.AddToGroupVersion(s, GroupVersion)
	return nil
})

// AddToScheme registers the kinds of this API.
func AddToScheme(s *runtime.Scheme) error { return schemeBuilder.AddToScheme(s) }

func register(kinds ...runtime.Object) {
	schemeBuilder.Register(func(s *runtime.Scheme) error {
		s.AddKnownTypes(GroupVersion, kinds...)
		return nil
	})
}
