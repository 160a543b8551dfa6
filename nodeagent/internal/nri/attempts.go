package nri

import (
	"maps"
	"sync"

	"github.com/gpuslice/gpuslice/nodeagent/internal/podstore"
)

// attempts remembers the gated containers that have not started. The runtime does not tell a plugin
// that it has refused an adjustment. But the kubelet then creates a container of the same name.
type attempts struct {
	mu     sync.Mutex
	byName map[containerName]attempt
}

type containerName struct{ podUID, name string }

func nameOf(c podstore.Container) containerName { return containerName{c.Pod.UID, c.Name} }

type attempt struct {
	id      string
	created bool
	// count includes the attempts before it, none of which started.
	count int
}

// blamesRule reports whether a failed attempt is a reason to do without the gate. A creation
// that fails after the plugins have run seldom has another cause, but a start often has.
func (a attempt) blamesRule() bool { return !a.created || a.count > 1 }

// begin records an attempt, and forgets those of pods that have gone.
func (a *attempts) begin(c podstore.Container, pods *podstore.Snapshot) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.byName == nil {
		a.byName = map[containerName]attempt{}
	}
	maps.DeleteFunc(a.byName, func(name containerName, _ attempt) bool { return pods.Pod(name.podUID) == nil })
	a.byName[nameOf(c)] = attempt{id: c.ID, count: a.byName[nameOf(c)].count + 1}
}

func (a *attempts) created(name containerName) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if last, found := a.byName[name]; found {
		last.created = true
		a.byName[name] = last
	}
}

func (a *attempts) last(c podstore.Container) (attempt, bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	last, found := a.byName[nameOf(c)]
	return last, found
}

func (a *attempts) has(c podstore.Container) bool {
	_, found := a.last(c)
	return found
}

func (a *attempts) forget(c podstore.Container) {
	a.mu.Lock()
	defer a.mu.Unlock()
	delete(a.byName, nameOf(c))
}
