// Package enforcer runs card.Step for each of the node's cards: it makes the
// driver calls, kills and pauses that Step asks for, and feeds the results back.
// It needs no API server.
//
// Each card has a worker of its own, and each driver call a goroutine of its
// own. No lock is held during a call, so a hung card delays no other.
package enforcer

import (
	"context"
	"errors"
	"maps"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-logr/logr"

	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/nodeagent/internal/card"
	"github.com/gpuslice/gpuslice/nodeagent/internal/cgroup"
	"github.com/gpuslice/gpuslice/nodeagent/internal/gate/launcher"
	"github.com/gpuslice/gpuslice/nodeagent/internal/gpu"
	"github.com/gpuslice/gpuslice/nodeagent/internal/podstore"
	"github.com/gpuslice/gpuslice/nodeagent/internal/selftest"
)

// Config is all that an Enforcer needs.
type Config struct {
	card.Config
	// IdleInterval is the time between samples while no share runs.
	IdleInterval time.Duration
	// Open is called until it returns a driver.
	Open    func() (gpu.Driver, error)
	Cgroups *cgroup.Tree
	Pods    *podstore.Store
	// Gates may be nil. SelfTest is needed only if Gate is set.
	Gates    *launcher.Launcher
	SelfTest *selftest.Tester
	// Report is told of incidents, and Changed of a change in the Snapshot's cards or weaknesses, or a container's first pause.
	// Neither may block.
	Report  func(podstore.Incident)
	Changed func()
	Log     logr.Logger
}

// Enforcer is safe for concurrent use.
type Enforcer struct {
	config    Config
	throttler *cgroup.Throttler
	// gates is nil if config.Gates is. Only Run uses it.
	gates   *launcher.Poller
	started time.Time
	nri     atomic.Bool
	gateErr atomic.Pointer[error]

	mu sync.Mutex
	// listed is set once the driver has given its cards, or an error.
	listed    bool
	driverErr error
	version   string
	workers   []*worker
	distances [][]int32
	totals    map[ContainerKey]Totals
}

// New returns an Enforcer that has not yet opened the driver.
func New(config Config) *Enforcer {
	e := &Enforcer{
		config: config, throttler: cgroup.NewThrottler(config.Cgroups), started: time.Now(),
		driverErr: errors.New("the driver does not answer"), totals: map[ContainerKey]Totals{},
	}
	if config.Gates != nil {
		e.gates = config.Gates.NewPoller()
	}
	return e
}

// Run enforces the shares until ctx ends. It leaves nothing paused.
func (e *Enforcer) Run(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	var throttling sync.WaitGroup
	throttling.Go(func() { e.throttler.Run(ctx) })
	defer throttling.Wait()
	defer cancel()
	// Nothing waits for this goroutine, because it may be stuck in the driver.
	stopped := make(chan error, 1)
	go func() { stopped <- e.watchDriver(ctx) }()

	for last, pods := time.Now(), e.config.Pods.Snapshot(); ; {
		select {
		case <-ctx.Done():
			return nil
		case err := <-stopped:
			return err
		case <-pods.Outdated():
			// The interval may be another now. Only the first complete list of pods is worth an early tick.
			was := pods
			if pods = e.config.Pods.Snapshot(); pods.Synced() == was.Synced() {
				continue
			}
		case <-time.After(e.interval() - time.Since(last)):
		}
		last = time.Now()
		e.offer("", e.readGates())
		e.offer("", card.Tick{})
		e.mu.Lock()
		maps.DeleteFunc(e.totals, func(key ContainerKey, _ Totals) bool { return e.config.Pods.Snapshot().Pod(key.PodUID) == nil })
		e.mu.Unlock()
	}
}

func (e *Enforcer) interval() time.Duration {
	if pods := e.config.Pods.Snapshot(); pods.Idle() && (!pods.Synced() || e.Snapshot().Settled) {
		return e.config.IdleInterval
	}
	return e.config.Interval
}

// workersOf returns the worker of the card with the UUID, or all of them if it is empty.
func (e *Enforcer) workersOf(uuid string) (found []*worker) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, w := range e.workers {
		if uuid == "" || w.state.Load().Status.UUID == uuid {
			found = append(found, w)
		}
	}
	return found
}

func (e *Enforcer) offer(uuid string, sample card.Sample) {
	for _, w := range e.workersOf(uuid) {
		w.offer(sample)
	}
}

// SetNRI says whether SetLimits is called for each container before it starts.
func (e *Enforcer) SetNRI(connected bool) {
	e.nri.Store(connected)
	e.offer("", nil)
}

// SetLimits sets the driver's limits for a container that is about to run its first process, and returns by the
// time that ctx ends. It returns false if a card at the level Driver took no limit in time. The watchdog
// then holds the share, and the pod is told.
func (e *Enforcer) SetLimits(ctx context.Context, c podstore.Container, cgroupDir string) bool {
	ctx, cancel := context.WithTimeout(ctx, card.CallTimeout)
	defer cancel()
	var cards sync.WaitGroup
	var failed atomic.Bool
	for _, grant := range c.Pod.Allocation.Grants(c.Name) {
		for _, w := range e.workersOf(grant.UUID) {
			cards.Go(func() {
				promised := w.state.Load().MemoryLevel(c.Pod, c.Name) == v1alpha1.MemoryLevelDriver
				if !w.awaitLimit(ctx, card.ContainerStarting{Container: c, CgroupDir: cgroupDir}) && promised {
					failed.Store(true)
				}
			})
		}
	}
	cards.Wait()
	return !failed.Load()
}

// Alive returns an error if the throttler or a card's worker has stopped taking steps. A hung driver call stops neither.
func (e *Enforcer) Alive() error {
	if e.throttler.Stalled() {
		return errors.New("the throttler has stalled")
	}
	for _, w := range e.workersOf("") {
		if time.Since(w.state.Load().At) > max(e.config.Interval, e.config.IdleInterval)+time.Minute {
			return errors.New("the sampling loop has stalled")
		}
	}
	return nil
}

func (e *Enforcer) count(a podstore.Assignment, more Totals) {
	e.mu.Lock()
	defer e.mu.Unlock()
	key := ContainerKey{a.Pod.UID, a.Container}
	was := e.totals[key]
	if more.Throttled > 0 && was.Throttled == 0 {
		e.config.Changed()
	}
	e.totals[key] = Totals{
		Kills: was.Kills + more.Kills, Throttled: was.Throttled + more.Throttled,
		Refusals: was.Refusals + more.Refusals, Unchecked: was.Unchecked + more.Unchecked,
	}
}
