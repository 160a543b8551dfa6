package launcher

import (
	"os"
	"time"

	"github.com/gpuslice/gpuslice/nodeagent/internal/gate"
)

const (
	// maxAge is how long a gate whose folder has not changed is taken to be alive.
	maxAge = 10 * time.Second
	// clockStep is more than the resolution of a folder's modification time, within which a second change would not show.
	clockStep = 100 * time.Millisecond
)

// Poller reads every gate's Status again and again, for one stat of each gate that has nothing new to say.
// It is not safe for concurrent use.
type Poller struct {
	launcher *Launcher
	last     map[string]reading
}

type reading struct {
	status gate.Status
	// modified is the folder's time, which a new status changes because it is renamed into place.
	modified, at time.Time
}

// NewPoller returns a Poller of the Launcher's gates.
func (l *Launcher) NewPoller() *Poller { return &Poller{launcher: l} }

// Poll returns each Status, by container ID. It shows a new one at once, and the death of a gate within maxAge.
func (p *Poller) Poll(now time.Time) map[string]gate.Status {
	statuses, next := make(map[string]gate.Status, len(p.last)), make(map[string]reading, len(p.last))
	for _, id := range p.launcher.List() {
		fresh := reading{at: now}
		if info, err := os.Stat(string(p.launcher.folder(id))); err == nil {
			fresh.modified = info.ModTime()
		}
		r, found := p.last[id]
		if !found || !r.holds(fresh) {
			r = fresh
			r.status, found = p.launcher.Status(id)
		}
		if found {
			statuses[id], next[id] = r.status, r
		}
	}
	p.last = next
	return statuses
}

func (r reading) holds(fresh reading) bool {
	return r.status.Attached && r.modified.Equal(fresh.modified) && r.at.Sub(r.modified) > clockStep && fresh.at.Sub(r.at) < maxAge
}
