package ledger

import (
	"maps"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
)

// Namespace is what the ledger keeps of a Namespace: the labels by which pod affinity selects it.
type Namespace struct {
	name   string
	labels labels.Set
}

// NewNamespace returns the record of a Namespace.
func NewNamespace(namespace *corev1.Namespace) *Namespace {
	return &Namespace{name: namespace.Name, labels: namespace.Labels}
}

// SetNamespace records a Namespace that was added or changed. Snapshots share the map, so it writes to a copy.
func (l *Ledger) SetNamespace(namespace *Namespace) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.base.namespaces = maps.Clone(l.base.namespaces)
	l.base.namespaces[namespace.name] = namespace
}

// DeleteNamespace removes a Namespace.
func (l *Ledger) DeleteNamespace(namespace *Namespace) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.base.namespaces = maps.Clone(l.base.namespaces)
	delete(l.base.namespaces, namespace.name)
}

// ReplaceNamespaces records the list of all Namespaces.
func (l *Ledger) ReplaceNamespaces(list []*Namespace, _ Version) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.base.namespaces = make(map[string]*Namespace, len(list))
	for _, namespace := range list {
		l.base.namespaces[namespace.name] = namespace
	}
}
