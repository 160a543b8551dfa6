package ledger

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
)

// Peers are the pods that meet all the terms of an unbound pod's required pod
// affinity, and that will stay: they are neither terminating nor another pod's victims.
// Finding them takes a pass over all pods, which is put off until an answer depends on it.
type Peers struct {
	snapshot *Snapshot
	pod      *Pod
	matches  func(*Pod) bool
	// keys are the terms' topology keys.
	keys []string
	// nodes holds each peer's node, and counts the number of peers in each domain. They are nil until find.
	nodes  map[types.UID]*Node
	counts map[domain]int
}

type domain struct{ key, value string }

// Peers returns an unbound pod's peers, or nil if it has no required pod affinity.
func (s *Snapshot) Peers(pod *Pod) *Peers {
	affinity := pod.Constraints.affinity
	if affinity == nil || affinity.PodAffinity == nil || len(affinity.PodAffinity.RequiredDuringSchedulingIgnoredDuringExecution) == 0 {
		return nil
	}
	terms, keys := affinity.PodAffinity.RequiredDuringSchedulingIgnoredDuringExecution, sets.New[string]()
	for _, term := range terms {
		keys.Insert(term.TopologyKey)
	}
	return &Peers{snapshot: s, pod: pod, matches: s.matcher(pod, terms), keys: sets.List(keys)}
}

func (p *Peers) find() {
	if p.nodes != nil {
		return
	}
	p.nodes, p.counts = map[types.UID]*Node{}, map[domain]int{}
	for n := range p.snapshot.Nodes {
		for _, pod := range n.Pods {
			isVictim := func(a *Assumption) bool { return !a.Pod.Is(p.pod) && slices.ContainsFunc(a.Victims, pod.Is) }
			if n.Node == nil || pod.Terminating || !p.matches(pod) || slices.ContainsFunc(n.Assumed, isVictim) {
				continue
			}
			for _, key := range p.keys {
				if value, found := n.Node.labels[key]; found {
					p.nodes[pod.UID] = n.Node
					p.counts[domain{key, value}]++
				}
			}
		}
	}
}

// matcher returns a test of whether a pod meets all of the owner's terms.
func (s *Snapshot) matcher(owner *Pod, terms []corev1.PodAffinityTerm) func(*Pod) bool {
	selectors, namespaces := make([]labels.Selector, len(terms)), make([]sets.Set[string], len(terms))
	for i, term := range terms {
		selectors[i], namespaces[i] = selectorOf(term.LabelSelector), sets.New(term.Namespaces...)
		if len(term.Namespaces) == 0 && term.NamespaceSelector == nil {
			namespaces[i].Insert(owner.Namespace)
		}
		selector := selectorOf(term.NamespaceSelector)
		for name, namespace := range s.namespaces {
			if selector.Matches(namespace.labels) {
				namespaces[i].Insert(name)
			}
		}
	}
	return func(p *Pod) bool {
		for i := range terms {
			if !namespaces[i].Has(p.Namespace) || !selectors[i].Matches(p.labelSet()) {
				return false
			}
		}
		return true
	}
}

// selectorOf returns a selector that matches nothing in place of one that is missing or wrong.
func selectorOf(selector *metav1.LabelSelector) labels.Selector {
	if parsed, err := metav1.LabelSelectorAsSelector(selector); err == nil {
		return parsed
	}
	return labels.Nothing()
}

// Has reports whether a pod is one of the peers.
func (p *Peers) Has(pod *Pod) bool {
	if p == nil || !p.matches(pod) {
		return false
	}
	p.find()
	return p.nodes[pod.UID] != nil
}

// Allow reports whether the affinity lets its pod on a node once the victims have left. Nil allows every node.
func (p *Peers) Allow(node *Node, victims []*Pod) bool {
	if p == nil || node == nil {
		return p == nil
	}
	p.find()
	leaving := slices.DeleteFunc(slices.Clone(victims), func(victim *Pod) bool { return !p.Has(victim) })
	// A pod that meets its own terms may be the first of its kind.
	first := p.matches(p.pod) && len(leaving) == len(p.nodes)
	for _, key := range p.keys {
		value, found := node.labels[key]
		staying := p.counts[domain{key, value}]
		for _, victim := range leaving {
			if theirs, has := p.nodes[victim.UID].labels[key]; has && theirs == value {
				staying--
			}
		}
		if !found || staying == 0 && !first {
			return false
		}
	}
	return true
}
