// Package warden is the agent's loop: it samples the cards, holds each
// container to its share, and keeps what it found for others to publish.
// It needs no API server.
//
// The loop itself never calls the driver. It asks each question in a goroutine
// of its own and acts on each answer as it comes, so a slow call delays
// nothing but its own next asking.
package warden

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/go-logr/logr"

	"github.com/gpuslice/gpuslice/nodeagent/internal/cgroup"
	"github.com/gpuslice/gpuslice/nodeagent/internal/gpu"
	"github.com/gpuslice/gpuslice/nodeagent/internal/roster"
)

// surveyEvery is how often a healthy card is asked again what it is.
const surveyEvery = time.Minute

// Config is all that a Warden needs.
type Config struct {
	// Open is called until it returns a driver.
	Open    func() (gpu.Driver, error)
	Cgroups *cgroup.Tree
	Roster  *roster.Roster
	// Interval is the time between samples while shares run, and IdleInterval while none does.
	Interval, IdleInterval time.Duration
	// FaultQuiet is how long a card must go without a fault to count as healthy again.
	FaultQuiet time.Duration
	// UnifiedMemoryMiB is the size of cards that report none. Zero leaves them out.
	UnifiedMemoryMiB int64
	// Report is told of incidents, and Changed of a change in Inventory or Weaknesses.
	// Neither may block or call the Warden.
	Report  func(roster.Incident)
	Changed func()
	Log     logr.Logger
}

// Warden is safe for concurrent use.
type Warden struct {
	Config
	pulser *cgroup.Pulser
	// fatal takes the error that only a restart can mend.
	fatal chan error
	// surveyed is closed, through endSurvey, once every card has answered or failed to.
	surveyed  chan struct{}
	endSurvey func()

	mu        sync.Mutex
	stopped   bool
	driver    gpu.Driver
	driverErr error
	version   string
	census    question
	cards     []*card
	distances [][]int32
	// hooked is set while the runtime tells of containers before they start.
	hooked   bool
	tallies  map[containerKey]*Tally
	lastTick time.Time
}

// containerKey names a container across its restarts.
type containerKey struct{ podUID, name string }

// question is one kind of call to the driver, of which at most one is under way.
type question struct {
	asked   time.Time
	pending bool
}

// New returns a Warden that has not yet opened the driver.
func New(config Config) *Warden {
	surveyed := make(chan struct{})
	return &Warden{
		Config: config, pulser: cgroup.NewPulser(config.Cgroups), fatal: make(chan error, 1),
		surveyed: surveyed, endSurvey: sync.OnceFunc(func() { close(surveyed) }),
		tallies: map[containerKey]*Tally{}, lastTick: time.Now(),
	}
}

// Run holds the shares until ctx ends. It leaves nothing paused.
func (w *Warden) Run(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	var pulsing sync.WaitGroup
	pulsing.Go(func() { w.pulser.Run(ctx) })
	defer pulsing.Wait()
	defer cancel()
	defer w.locked(func() { w.stopped = true })

	synced := w.Roster.Synced()
	last := w.tick(ctx)
	for {
		changed := w.Roster.Changed()
		select {
		case <-ctx.Done():
			return nil
		case err := <-w.fatal:
			return err
		case <-changed: // The interval may be another now.
		case <-synced:
			synced, last = nil, w.tick(ctx)
		case <-time.After(w.interval() - time.Since(last)):
			last = w.tick(ctx)
		}
	}
}

func (w *Warden) interval() time.Duration {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.Roster.Idle() && (w.settled() || !w.synced()) {
		return w.IdleInterval
	}
	return w.Interval
}

func (w *Warden) synced() bool {
	select {
	case <-w.Roster.Synced():
		return true
	default:
		return false
	}
}

func (w *Warden) tick(ctx context.Context) time.Time {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.lastTick = time.Now()
	if w.driverErr != nil || time.Since(w.census.asked) >= surveyEvery {
		w.takeCensus(ctx)
	}
	for _, c := range w.cards {
		if c.err != nil || time.Since(c.survey.asked) >= surveyEvery {
			w.survey(c)
		}
		w.sample(c)
		w.dropStalePauses(c)
		w.review(c)
	}
	maps.DeleteFunc(w.tallies, func(key containerKey, _ *Tally) bool { return w.Roster.Pod(key.podUID) == nil })
	return w.lastTick
}

// ask runs call without the lock, unless the question is still pending, and then its answer with the lock.
func (w *Warden) ask(q *question, call func() (answer func())) {
	if q.pending {
		return
	}
	*q = question{asked: time.Now(), pending: true}
	go func() {
		answer := call()
		w.locked(func() {
			q.pending = false
			if !w.stopped {
				answer()
			}
		})
	}()
}

func (w *Warden) locked(do func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	do()
}

// takeCensus opens the driver if need be, and counts its cards.
func (w *Warden) takeCensus(ctx context.Context) {
	driver := w.driver
	w.ask(&w.census, func() func() {
		var count int
		var version string
		var err error
		if driver == nil {
			if driver, err = w.Open(); err == nil {
				go w.watchFaults(ctx, driver)
			}
		}
		if err == nil {
			version = driver.Version()
			count, err = driver.Count()
		}
		return func() {
			if errors.Is(err, gpu.ErrReplaced) && len(w.fatal) == 0 {
				w.fatal <- err
			}
			if err != nil && w.driverErr == nil {
				w.Log.Error(err, "The driver is not available; trying again")
			}
			w.driver, w.driverErr, w.version = driver, err, version
			// A card that has left the count stays on the list, and fails its survey.
			for len(w.cards) < count {
				w.cards = append(w.cards, newCard(len(w.cards)))
				w.survey(w.cards[len(w.cards)-1])
			}
			if len(w.distances) != count {
				go w.measureDistances(driver, count)
			}
			w.noteSurveyed()
			w.Changed()
		}
	})
}

// Surveyed returns a channel that is closed once Limit knows all the cards that answer.
func (w *Warden) Surveyed() <-chan struct{} { return w.surveyed }

func (w *Warden) noteSurveyed() {
	if !slices.ContainsFunc(w.cards, func(c *card) bool { return c.survey.pending }) {
		w.endSurvey()
	}
}

func (w *Warden) measureDistances(driver gpu.Driver, count int) {
	if count == 0 {
		return
	}
	if distances := driver.Distances(count); distances != nil {
		w.locked(func() { w.distances = distances })
		w.Changed()
	}
}

// SetHooked says whether Limit is called for each container before it starts.
func (w *Warden) SetHooked(hooked bool) {
	w.locked(func() {
		w.hooked = hooked
		for _, c := range w.cards {
			w.review(c)
		}
	})
}

// Running returns an error if the loop has stopped turning.
func (w *Warden) Running() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if time.Since(w.lastTick) > max(w.Interval, w.IdleInterval)+time.Minute {
		return errors.New("the sampling loop has stalled")
	}
	return nil
}

func (w *Warden) tally(claim roster.Claim) *Tally {
	key := containerKey{claim.Pod.UID, claim.Container}
	if w.tallies[key] == nil {
		w.tallies[key] = &Tally{}
	}
	return w.tallies[key]
}
