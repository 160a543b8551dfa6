package nri

import (
	"maps"
	"sync"

	"github.com/gpuslice/gpuslice/nodeagent/internal/podstore"
)

// attempts counts, for each of a pod's containers, the creations that have come to nothing. The runtime does not tell
// a plugin that it has refused an adjustment. But the kubelet then creates a container of the same name.
type attempts struct {
	mu     sync.Mutex
	byName map[containerName]int
}

type containerName struct{ podUID, name string }

func nameOf(c podstore.Container) containerName { return containerName{c.Pod.UID, c.Name} }

// begin records an attempt, and forgets those of pods that have gone.
func (a *attempts) begin(c podstore.Container, pods *podstore.Snapshot) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.byName == nil {
		a.byName = map[containerName]int{}
	}
	maps.DeleteFunc(a.byName, func(name containerName, _ int) bool { return pods.Pod(name.podUID) == nil })
	a.byName[nameOf(c)]++
}

func (a *attempts) count(c podstore.Container) int {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.byName[nameOf(c)]
}

func (a *attempts) has(c podstore.Container) bool { return a.count(c) > 0 }

func (a *attempts) forget(c podstore.Container) {
	a.mu.Lock()
	defer a.mu.Unlock()
	delete(a.byName, nameOf(c))
}
