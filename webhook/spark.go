package webhook

import (
	"context"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"
)

const (
	crdMaxAge = time.Minute
	// crdTimeout leaves most of the webhook's own timeout for the answer.
	crdTimeout = 2 * time.Second
)

var crdKind = schema.GroupVersionKind{Group: "apiextensions.k8s.io", Version: "v1", Kind: "CustomResourceDefinition"}

// sparkCRDs knows which of the Spark operator's CRDs would drop a pod template.
// The API server prunes only after admission, so no request shows it. A CRD is
// read when an application needs it, as most clusters have none to watch.
type sparkCRDs struct {
	read func(name string) (*unstructured.Unstructured, error)

	mu    sync.Mutex
	known map[string]crdReading
}

type crdReading struct {
	outdated bool
	at       time.Time
}

func newSparkCRDs(ctx context.Context, reader client.Reader) *sparkCRDs {
	return &sparkCRDs{known: map[string]crdReading{}, read: func(name string) (*unstructured.Unstructured, error) {
		ctx, cancel := context.WithTimeout(ctx, crdTimeout)
		defer cancel()
		crd := &unstructured.Unstructured{}
		crd.SetGroupVersionKind(crdKind)
		return crd, reader.Get(ctx, client.ObjectKey{Name: name}, crd)
	}}
}

// outdated keeps its last answer, at first false, while the CRD cannot be read.
func (s *sparkCRDs) outdated(name string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	reading := s.known[name]
	if time.Since(reading.at) < crdMaxAge {
		return reading.outdated
	}
	if crd, err := s.read(name); err != nil {
		log.Log.Error(err, "Could not check that the CRD holds pod templates", "crd", name)
	} else {
		reading.outdated = lacksRoleTemplate(crd)
	}
	reading.at = time.Now()
	s.known[name] = reading
	return reading.outdated
}

// lacksRoleTemplate reports whether the stored version lists an executor's fields, and no template among them.
func lacksRoleTemplate(crd *unstructured.Unstructured) bool {
	at := func(tree any, path ...string) map[string]any {
		node, _ := tree.(map[string]any)
		for _, key := range path {
			node, _ = node[key].(map[string]any)
		}
		return node
	}
	versions, _ := at(crd.Object, "spec")["versions"].([]any)
	for _, version := range versions {
		if at(version)["storage"] != true {
			continue
		}
		spec := at(version, "schema", "openAPIV3Schema", "properties", "spec", "properties")
		if scheduled := at(spec, "template", "properties"); scheduled != nil {
			spec = scheduled
		}
		executor := at(spec, "executor", "properties")
		return executor != nil && executor["template"] == nil
	}
	return false
}
