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

// sparkCRDCache remembers which of the Spark operator's CRDs have no pod template
// in their schema. The API server prunes unknown fields only after admission, so
// a request does not show it. CRDs are read on demand, as most clusters have none to watch.
type sparkCRDCache struct {
	reader  client.Reader
	mu      sync.Mutex
	entries map[string]crdEntry
}

type crdEntry struct {
	prunesTemplates bool
	readAt          time.Time
}

// prunesTemplates keeps its last answer, at first false, while the CRD cannot be read.
func (c *sparkCRDCache) prunesTemplates(ctx context.Context, name string) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	entry := c.entries[name]
	if time.Since(entry.readAt) < crdMaxAge {
		return entry.prunesTemplates
	}
	// Later requests use the result too, so it must not depend on this one's client.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), crdTimeout)
	defer cancel()
	var crd apiextensionsv1.CustomResourceDefinition
	if err := c.reader.Get(ctx, client.ObjectKey{Name: name}, &crd); err != nil {
		log.FromContext(ctx).Error(err, "Could not check that the CRD holds pod templates", "crd", name)
	} else {
		entry.prunesTemplates = lacksRoleTemplate(&crd)
	}
	entry.readAt = time.Now()
	c.entries[name] = entry
	return entry.prunesTemplates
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
