package ledger

import (
	"hash/maphash"
	"maps"
	"slices"
)

// shards is the number of maps over which the nodes are spread. A change to a node copies one of them.
const shards = 256

var shardSeed = maphash.MakeSeed()

func shardOf(name string) uint64 { return maphash.String(shardSeed, name) % shards }

// Snapshot is the ledger at one moment. Nothing that it refers to ever changes, so it is read with no lock.
type Snapshot struct {
	// Version is the version up to which every change to a pod is known.
	Version Version
	// Generation rises with each change that may make room on a node.
	Generation uint64
	nodes      [shards]map[string]*NodeInfo
	// budgets is by namespace.
	budgets map[string][]*Budget
}

// Snapshot returns the current state. It shares with the last snapshot every shard in which no node has changed.
func (l *Ledger) Snapshot() *Snapshot {
	l.mu.Lock()
	defer l.mu.Unlock()
	for name, n := range l.edited {
		n.View = n.Without(func(*Pod) bool { return false })
		n.Nominees = slices.DeleteFunc(slices.Clone(n.nominated), func(p *Pod) bool { return !p.WantsCards() || l.assumed[p.UID] != nil })
		shard := make(map[string]*NodeInfo, len(l.base.nodes[shardOf(name)]))
		maps.Copy(shard, l.base.nodes[shardOf(name)])
		if shard[name] = n; n.empty() {
			delete(shard, name)
		}
		l.base.nodes[shardOf(name)] = shard
	}
	l.edited = map[string]*NodeInfo{}
	return new(l.base)
}

// Node returns the named node, or an empty one if the ledger knows nothing of it.
func (s *Snapshot) Node(name string) *NodeInfo {
	if n := s.nodes[shardOf(name)][name]; n != nil {
		return n
	}
	return &NodeInfo{Name: name, View: noCards}
}

// Nodes yields every node, in no particular order.
func (s *Snapshot) Nodes(yield func(*NodeInfo) bool) {
	for _, shard := range &s.nodes {
		for _, n := range shard {
			if !yield(n) {
				return
			}
		}
	}
}

// Names yields the name of every node.
func (s *Snapshot) Names(yield func(string) bool) {
	s.Nodes(func(n *NodeInfo) bool { return yield(n.Name) })
}
