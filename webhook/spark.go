package webhook

import (
	"context"
	"sync"
	"time"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"
)

const (
	crdMaxAge = time.Minute
	// crdTimeout leaves most of the webhook's own timeout for the answer.
	crdTimeout = 2 * time.Second
)

// sparkCRDs knows which of the Spark operator's CRDs would drop a pod template.
// The API server prunes only after admission, so no request shows it. A CRD is
// read when an application needs it, as most clusters have none to watch.
type sparkCRDs struct {
	read func(name string) (*apiextensionsv1.CustomResourceDefinition, error)

	mu    sync.Mutex
	known map[string]crdReading
}

type crdReading struct {
	outdated bool
	at       time.Time
}

func newSparkCRDs(ctx context.Context, reader client.Reader) *sparkCRDs {
	return &sparkCRDs{known: map[string]crdReading{}, read: func(name string) (*apiextensionsv1.CustomResourceDefinition, error) {
		ctx, cancel := context.WithTimeout(ctx, crdTimeout)
		defer cancel()
		crd := &apiextensionsv1.CustomResourceDefinition{}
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
func lacksRoleTemplate(crd *apiextensionsv1.CustomResourceDefinition) bool {
	for _, version := range crd.Spec.Versions {
		if !version.Storage || version.Schema == nil || version.Schema.OpenAPIV3Schema == nil {
			continue
		}
		spec := version.Schema.OpenAPIV3Schema.Properties["spec"].Properties
		if scheduled := spec["template"].Properties; scheduled != nil {
			spec = scheduled
		}
		executor := spec["executor"].Properties
		_, hasTemplate := executor["template"]
		return executor != nil && !hasTemplate
	}
	return false
}
