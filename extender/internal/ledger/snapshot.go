package ledger

import (
	"slices"

	"github.com/gpuslice/gpuslice/extender/internal/pack"
)

// chunkSize is the number of nodes in a chunk. A change to a node copies only its chunk.
const chunkSize = 64

// Snapshot is the ledger at one moment. Nothing that it refers to ever changes, so it is read with no lock.
type Snapshot struct {
	// Version is the version up to which every change to a pod is known.
	Version Version
	// Generation rises with each change that may make room on a node.
	Generation uint64
	// index gives each node's position in chunks. It is rebuilt only when a node is added or removed.
	index  map[string]int
	chunks [][]*NodeInfo
	// budgets is by namespace.
	budgets    map[string][]*Budget
	namespaces map[string]*Namespace
	// accounts is by namespace, and kinds counts the installed cards.
	accounts map[string]*Account
	kinds    map[pack.Kind]int
}

// Snapshot returns the current state. It shares with the last snapshot every chunk in which no node has changed.
func (l *Ledger) Snapshot() *Snapshot {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.snapshot()
}

func (l *Ledger) snapshot() *Snapshot {
	s := l.base
	s.recount(&l.base, l.edited)
	s.chunks = slices.Clone(s.chunks)
	var added []*NodeInfo
	var removed bool
	for name, n := range l.edited {
		n.View = n.Without(func(*Pod) bool { return false })
		n.Nominees = slices.DeleteFunc(slices.Clone(n.nominated), func(p *Pod) bool { return !p.WantsCards() || p.Terminating || l.assumed[p.UID] != nil })
		if i, known := s.index[name]; known {
			chunk := slices.Clone(s.chunks[i/chunkSize])
			chunk[i%chunkSize], s.chunks[i/chunkSize] = n, chunk
			removed = removed || n.empty()
		} else {
			added = append(added, n)
		}
	}
	if removed || len(added) > 0 {
		all := slices.DeleteFunc(slices.AppendSeq(added, s.Nodes), (*NodeInfo).empty)
		s.index, s.chunks = make(map[string]int, len(all)), slices.Collect(slices.Chunk(all, chunkSize))
		for i, n := range all {
			s.index[n.Name] = i
		}
	}
	l.base, l.edited = s, map[string]*NodeInfo{}
	return &s
}

// Node returns the named node, or an empty one if the ledger knows nothing of it.
func (s *Snapshot) Node(name string) *NodeInfo {
	if i, known := s.index[name]; known {
		return s.chunks[i/chunkSize][i%chunkSize]
	}
	return &NodeInfo{Name: name, View: noCards}
}

// Nodes yields every node, in no particular order.
func (s *Snapshot) Nodes(yield func(*NodeInfo) bool) {
	for i := range len(s.index) {
		if !yield(s.chunks[i/chunkSize][i%chunkSize]) {
			return
		}
	}
}

// Names yields the name of every node.
func (s *Snapshot) Names(yield func(string) bool) {
	s.Nodes(func(n *NodeInfo) bool { return yield(n.Name) })
}
