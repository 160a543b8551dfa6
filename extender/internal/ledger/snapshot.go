package ledger

import (
	"cmp"
	"maps"
	"slices"
)

// chunkSize is the number of nodes in a chunk. A change to a node copies only its chunk.
const chunkSize = 64

// Snapshot is the ledger at one moment. Nothing that it refers to ever changes, so it is read with no lock.
type Snapshot struct {
	// Version is the version up to which every change to a pod is known.
	Version Version
	// index gives each node's position in chunks. It is rebuilt only when a node is added or removed.
	index  map[string]int
	chunks [][]*NodeInfo
	// assumed is by UID, and leaves out kept places.
	assumed table[*Assumption]
	// The other tables are by namespace, or by name where there is none.
	usage      table[Usage]
	quotas     table[map[string]*Quota]
	budgets    table[map[string]*Budget]
	claims     table[map[string]*Claim]
	groups     table[map[string]Group]
	namespaces table[map[string]Namespace]
	volumes    table[map[string]*Volume]
}

// Snapshot returns the current state.
func (l *Ledger) Snapshot() *Snapshot {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.edited) > 0 {
		l.base = *l.base.withNodes(slices.Collect(maps.Values(l.edited))...)
		clear(l.edited)
	}
	return new(l.base)
}

// Edit returns the snapshot as it would be after a change to one node.
func (s *Snapshot) Edit(node string, change func(*NodeInfo)) *Snapshot {
	n := s.Node(node).clone()
	change(n)
	return s.withNodes(n)
}

// withNodes returns a snapshot that shares with this one every chunk in which no node has changed.
func (s *Snapshot) withNodes(edited ...*NodeInfo) *Snapshot {
	next := *s
	next.chunks = slices.Clone(s.chunks)
	var added []*NodeInfo
	var removed bool
	for _, n := range edited {
		n.refresh()
		next.recount(s.Node(n.Name), n)
		i, known := s.index[n.Name]
		if !known {
			added = append(added, n)
			continue
		}
		chunk := slices.Clone(next.chunks[i/chunkSize])
		chunk[i%chunkSize] = n
		next.chunks[i/chunkSize] = chunk
		removed = removed || n.empty()
	}
	if removed || len(added) > 0 {
		all := slices.DeleteFunc(slices.AppendSeq(added, next.Nodes), (*NodeInfo).empty)
		slices.SortFunc(all, func(a, b *NodeInfo) int { return cmp.Compare(a.Name, b.Name) })
		next.chunks = slices.Collect(slices.Chunk(all, chunkSize))
		next.index = make(map[string]int, len(all))
		for i, n := range all {
			next.index[n.Name] = i
		}
	}
	return &next
}

// Node returns the named node, or an empty one if the ledger knows nothing of it.
func (s *Snapshot) Node(name string) *NodeInfo {
	if i, known := s.index[name]; known {
		return s.NodeAt(i)
	}
	return &NodeInfo{Name: name, View: noCards}
}

// Nodes yields every node, by name.
func (s *Snapshot) Nodes(yield func(*NodeInfo) bool) {
	for i := range s.NodeCount() {
		if !yield(s.NodeAt(i)) {
			return
		}
	}
}

// NodeAt returns the node at a position in the order of the names.
func (s *Snapshot) NodeAt(i int) *NodeInfo { return s.chunks[i/chunkSize][i%chunkSize] }

// NodeCount returns the number of nodes.
func (s *Snapshot) NodeCount() int { return len(s.index) }

// Usage returns what a namespace has taken.
func (s *Snapshot) Usage(namespace string) Usage { return s.usage.get(namespace) }

// Assumed returns a pod's reservation or hold, or nil. A kept place is neither.
func (s *Snapshot) Assumed(pod *Pod) *Assumption { return s.assumed.get(string(pod.UID)) }

// Quotas returns a namespace's quotas, by name.
func (s *Snapshot) Quotas(namespace string) []*Quota {
	return slices.SortedFunc(maps.Values(s.quotas.get(namespace)), func(a, b *Quota) int { return cmp.Compare(a.Name, b.Name) })
}

// NamespacesWithQuota yields them in no order.
func (s *Snapshot) NamespacesWithQuota(yield func(string) bool) {
	s.quotas.all(func(namespace string, _ map[string]*Quota) bool { return yield(namespace) })
}

// Budgets returns a namespace's disruption budgets, which the caller must not change.
func (s *Snapshot) Budgets(namespace string) map[string]*Budget { return s.budgets.get(namespace) }

// Claim returns a PersistentVolumeClaim, or nil.
func (s *Snapshot) Claim(namespace, name string) *Claim { return s.claims.get(namespace)[name] }

// Volume returns a PersistentVolume, or nil.
func (s *Snapshot) Volume(name string) *Volume { return s.volumes.get(name)[name] }

// GangSize returns that of a pod's gang. It is zero for a PodGroup that does not exist.
func (s *Snapshot) GangSize(pod *Pod) int {
	return cmp.Or(pod.GangSize, s.groups.get(pod.Namespace)[pod.Gang].size)
}

// Namespace returns the zero value for one that is unknown.
func (s *Snapshot) Namespace(name string) Namespace { return s.namespaces.get(name)[name] }
