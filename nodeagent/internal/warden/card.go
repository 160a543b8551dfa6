package warden

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/nodeagent/internal/gpu"
)

const (
	// maxFailures is the number of samples in a row that may fail before a card counts as unhealthy.
	maxFailures = 3
	// maxSilence is how long a card may take to answer before it does.
	maxSilence = 10 * time.Second
)

// card is all that is known of one card. The Warden's lock guards it.
type card struct {
	index int
	// device is nil until the card has answered.
	device gpu.Card
	info   gpu.Info
	// noLimits and noPause say why the driver holds no limits, and why processes cannot be paused.
	noLimits, noPause error

	survey, memory, activity, charge question

	// err is why the card is failing.
	err      error
	failures int
	fault    *gpu.Fault
	faultAt  time.Time

	processes map[int]*process
	// tenants holds the share containers that have a process on the card, by container ID.
	tenants   map[string]*tenant
	usedBytes uint64
	sampledAt time.Time
	// settled is set once the card's foreign memory is known, or cannot be.
	settled    bool
	foreignMiB int64
	foreignAt  time.Time
	kills      int

	busy    float64
	cursor  gpu.Cursor
	pacedAt time.Time
	// skipped is set if the last answer held no new utilisation sample.
	skipped bool
	// pausing is set while the pulser has orders for the sake of this card.
	pausing bool

	// told is the status of which Changed was last told.
	told status
}

// status is the part of a card's entry in the GPUNode that can change.
type status struct {
	uuid, model                     string
	totalMiB, usableMiB, foreignMiB int64
	state                           v1alpha1.CardState
	levels                          v1alpha1.Levels
	message                         string
	settled                         bool
}

func newCard(index int) *card {
	return &card{index: index, processes: map[int]*process{}, tenants: map[string]*tenant{}}
}

// survey asks a card what it is and can do.
func (w *Warden) survey(c *card) {
	driver, known, noLimits := w.driver, c.info.UUID, c.noLimits
	w.ask(&c.survey, func() func() {
		device, info, err := driver.Card(c.index)
		if err == nil && info.UUID != known {
			noLimits = w.tryLimits(device, info)
		}
		noPause := w.Cgroups.CanPause()
		return func() {
			defer w.noteSurveyed()
			defer w.review(c)
			if err != nil {
				c.err = err
				return
			}
			if info.TotalBytes == 0 {
				info.TotalBytes = uint64(w.UnifiedMemoryMiB) * share.MiB
			}
			// As process 1 the agent is outside the node's pid namespace, and the driver's lists are silently empty.
			info.ListsProcesses = info.ListsProcesses && os.Getpid() != 1
			first := c.device == nil
			if info.UUID != known {
				c.noLimits = noLimits
			}
			c.device, c.info, c.noPause = device, info, noPause
			w.Roster.SetCard(info.UUID, c.usableMiB())
			if !info.ListsProcesses {
				c.err, c.settled = nil, true
			} else if first || c.err != nil {
				w.sample(c)
			}
			if first {
				c.err = nil
			}
		}
	})
}

// usableMiB rounds down, so the shares of a card never add up to more than it has.
func (c *card) usableMiB() int64 {
	return int64((c.info.TotalBytes - c.info.ReservedBytes) / share.MiB)
}

// fail takes note of a sample that failed.
func (c *card) fail(err error) {
	if c.failures++; c.failures >= maxFailures || errors.Is(err, gpu.ErrLost) {
		c.err = err
	}
}

// blind returns why the card's processes cannot be seen at present, or nil.
func (c *card) blind() error {
	silent := func(q question) bool { return q.pending && time.Since(q.asked) > maxSilence }
	if silent(c.memory) || c.device == nil && silent(c.survey) {
		return fmt.Errorf("the driver has not answered for over %v", maxSilence)
	}
	return c.err
}

func (w *Warden) watchFaults(ctx context.Context, driver gpu.Driver) {
	for ctx.Err() == nil {
		switch fault, err := driver.NextFault(); {
		case errors.Is(err, gpu.ErrUnsupported):
			w.Log.Info("The driver reports no events; only failing samples will mark a card unhealthy")
			return
		case err != nil:
			// A lost card can fail every wait. Its own samples tell which card it is.
			time.Sleep(time.Second)
		case fault != nil:
			w.Log.Info("The driver reported a fault", "card", fault.UUID, "xid", fault.Xid)
			w.locked(func() {
				for _, c := range w.cards {
					switch fault.UUID {
					case "":
						w.survey(c)
					case c.info.UUID:
						c.fault, c.faultAt = fault, time.Now()
						w.review(c)
					}
				}
			})
		}
	}
}

// review works out a card's status, and announces a change.
func (w *Warden) review(c *card) {
	s := status{
		uuid: c.info.UUID, model: c.info.Model, settled: c.settled || c.blind() != nil,
		totalMiB: int64(c.info.TotalBytes / share.MiB), usableMiB: c.usableMiB(), foreignMiB: c.foreignMiB,
	}
	var weaker []string
	s.levels, weaker = w.levels(c)
	if s.state, s.message = w.state(c); s.state == v1alpha1.CardReady {
		s.message = strings.Join(weaker, "; ")
	}
	if s == c.told {
		return
	}
	if s.settled && (s.state != c.told.state || s.message != c.told.message || !c.told.settled) {
		w.Log.Info("Card", "index", c.index, "uuid", s.uuid, "state", s.state, "levels", s.levels, "message", s.message)
	}
	c.told = s
	w.Changed()
}

func (w *Warden) state(c *card) (v1alpha1.CardState, string) {
	switch {
	case c.blind() != nil:
		return v1alpha1.CardUnhealthy, fmt.Sprintf("%v; see the node's kernel log, and reset the card if it does not return", c.blind())
	case c.device == nil:
		return v1alpha1.CardUnhealthy, "the card has not answered yet"
	case c.fault != nil && time.Since(c.faultAt) < w.FaultQuiet:
		return v1alpha1.CardUnhealthy, fmt.Sprintf("the driver reported Xid %d; the card returns after %v without another", c.fault.Xid, w.FaultQuiet)
	case c.info.MIG:
		return v1alpha1.CardUnsupported, "MIG is enabled; disable it to share the card through gpuslice"
	case c.usableMiB() == 0:
		return v1alpha1.CardUnsupported, "the card reports no memory size, as those with unified memory do; give one in the chart's agent.unifiedMemory"
	default:
		return v1alpha1.CardReady, ""
	}
}

// levels returns how firmly a card holds shares, and why it is not more so.
func (w *Warden) levels(c *card) (levels v1alpha1.Levels, weaker []string) {
	levels = v1alpha1.Levels{Memory: v1alpha1.MemoryLevelNone, Compute: v1alpha1.ComputeLevelNone}
	if c.device == nil || c.info.MIG {
		return levels, nil
	}
	switch {
	case c.noLimits == nil && w.hooked:
		levels.Memory = v1alpha1.MemoryLevelDriver
	case !c.info.ListsProcesses:
		weaker = append(weaker, "the driver lists no processes to the agent, so the card is offered only whole")
	case c.noLimits == nil:
		levels.Memory = v1alpha1.MemoryLevelWatchdog
		weaker = append(weaker, "the driver's own memory limits need NRI, which the container runtime does not offer")
	default:
		levels.Memory = v1alpha1.MemoryLevelWatchdog
		if !errors.Is(c.noLimits, gpu.ErrUnsupported) {
			weaker = append(weaker, fmt.Sprintf("the driver's own memory limits are not used: %v", c.noLimits))
		}
	}
	if why := c.cannotThrottle(); why != nil {
		return levels, append(weaker, fmt.Sprintf("compute is booked but not enforced: %v", why))
	}
	levels.Compute = v1alpha1.ComputeLevelThrottle
	return levels, weaker
}

func (c *card) cannotThrottle() error {
	if !c.info.ListsProcesses || !c.info.SamplesProcesses {
		return errors.New("the driver gives no utilisation by process")
	}
	return c.noPause
}

// settled reports whether enough is known to publish.
func (w *Warden) settled() bool {
	if w.driver == nil {
		return w.driverErr != nil || w.census.pending && time.Since(w.census.asked) > maxSilence
	}
	return !slices.ContainsFunc(w.cards, func(c *card) bool { return !c.told.settled })
}

func (w *Warden) cardByUUID(uuid string) *card {
	if i := slices.IndexFunc(w.cards, func(c *card) bool { return c.info.UUID == uuid }); i >= 0 {
		return w.cards[i]
	}
	return nil
}
