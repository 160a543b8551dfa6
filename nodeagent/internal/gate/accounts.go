package gate

import (
	"sync"
	"time"

	"github.com/gpuslice/gpuslice/nodeagent/internal/gpu"
)

// useTimeout is how long an allocation waits for the container's use to be known.
const useTimeout = 2 * time.Second

// accounts holds an account for each card that the container has used.
type accounts struct {
	cards gpu.Finder

	mu     sync.Mutex
	byUUID map[string]*account
}

func (all *accounts) of(uuid string) *account {
	all.mu.Lock()
	defer all.mu.Unlock()
	if all.byUUID == nil {
		all.byUUID = map[string]*account{}
	}
	if all.byUUID[uuid] == nil {
		var card gpu.Card
		all.byUUID[uuid] = &account{timeout: useTimeout, list: func() (processes []gpu.Process, err error) {
			if card == nil {
				if card, err = all.cards.Card(uuid); err != nil {
					return nil, err
				}
			}
			return card.Processes()
		}}
	}
	return all.byUUID[uuid]
}

// forget is told of each call: a thread that makes one has returned from its last.
func (all *accounts) forget(tid uint32) {
	all.mu.Lock()
	defer all.mu.Unlock()
	for _, a := range all.byUUID {
		a.drop(func(g *grant) bool { return g.tid == tid })
	}
}
