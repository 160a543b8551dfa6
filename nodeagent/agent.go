// Package nodeagent is the part of gpuslice that runs on each GPU node. It
// publishes the node's cards, hands each container the cards that it was
// given, and holds it to its share from outside.
//
// Holding shares never waits for the API server: this package only feeds the
// internal ones with pods, and publishes what they find.
package nodeagent

import (
	"context"
	"path/filepath"
	"time"

	"github.com/go-logr/logr"
	"golang.org/x/sync/errgroup"
	"k8s.io/client-go/rest"

	"github.com/gpuslice/gpuslice/nodeagent/internal/cgroup"
	"github.com/gpuslice/gpuslice/nodeagent/internal/gpu"
	"github.com/gpuslice/gpuslice/nodeagent/internal/nri"
	"github.com/gpuslice/gpuslice/nodeagent/internal/roster"
	"github.com/gpuslice/gpuslice/nodeagent/internal/warden"
)

// Run runs the agent until ctx ends, and leaves no process paused.
func Run(ctx context.Context, config *rest.Config, o Options, log logr.Logger) error {
	if err := o.Validate(); err != nil {
		return err
	}
	cgroups := cgroup.Open(o.cgroupRoot)
	if err := cgroups.ThawAll(); err != nil {
		log.Error(err, "Cannot thaw all that an earlier run left paused")
	}
	pods := roster.New()
	checkpoint := filepath.Join(o.stateDir, "roster.json")
	if o.stateDir != "" {
		if err := pods.Load(checkpoint); err != nil {
			log.Error(err, "Starting without the checkpoint")
		}
	}
	cluster, err := connect(config, o)
	if err != nil {
		return err
	}
	defer cluster.events.Shutdown()

	nodeDue, podsDue := newBell(), newBell()
	changed := func() { nodeDue.ring(); podsDue.ring() }
	notices := newNotifier(cluster, pods, podsDue, log)
	unifiedMiB, _ := o.unifiedMemoryMiB()
	cards := warden.New(warden.Config{
		Open: (&gpu.Library{Root: o.driverRoot}).Open, Cgroups: cgroups, Roster: pods,
		Interval: o.interval, IdleInterval: o.idleInterval, FaultQuiet: o.faultQuiet, UnifiedMemoryMiB: unifiedMiB,
		Report: notices.report, Changed: changed, Log: log,
	})
	hooks := nri.Config{
		Socket: o.nriSocket, Roster: pods, Cgroups: cgroups, Limit: cards.Limit, Report: notices.report, Log: log,
		Changed: func(connected bool) { cards.SetHooked(connected); changed() },
	}
	if o.usesCDI() {
		hooks.CDIKind = o.cdiKind
	}
	plugin := nri.New(hooks)
	node := newPublisher(cluster, o, pods, cards, plugin)

	group, ctx := errgroup.WithContext(ctx)
	background := func(run func()) { group.Go(func() error { run(); return nil }) }
	group.Go(func() error { return cards.Run(ctx) })
	group.Go(func() error { return cluster.watch(ctx, pods, changed) })
	group.Go(func() error { return serve(ctx, o.metricsAddress, metricsHandler(pods, cards, plugin)) })
	group.Go(func() error { return serve(ctx, o.healthAddress, healthHandler(cards.Running, node.ready)) })
	background(func() {
		// A container that met the plugin before its card is known would be refused, or get no limit in the driver.
		select {
		case <-cards.Surveyed():
		case <-time.After(surveyPatience):
		}
		plugin.Run(ctx)
	})
	background(func() {
		reconcile(ctx, pods.Synced(), podsDue, log, func() error { return notices.sync(ctx, cards) })
		notices.flush(ctx)
	})
	background(func() {
		reconcile(ctx, pods.Synced(), nodeDue, log, func() error { return node.sync(ctx) })
		if err := node.signOff(ctx); err != nil {
			log.Error(err, "Cannot mark the GPUNode as not ready")
		}
	})
	if o.stateDir != "" {
		background(func() { keepCheckpoint(ctx, pods, checkpoint, log) })
	}
	return group.Wait()
}

// bell wakes one listener. Rings that come while it is busy count as one.
type bell chan struct{}

func newBell() bell { return make(bell, 1) }

func (b bell) ring() {
	select {
	case b <- struct{}{}:
	default:
	}
}

const (
	// minRest is the least time between two rounds of writes. It doubles with each failure, up to maxRest.
	minRest, maxRest = 100 * time.Millisecond, 10 * time.Second
	// recheck is how often what has no watch, such as the CDI specs, is looked at again.
	recheck = 10 * time.Second
	// surveyPatience is how long a silent card can keep the plugin from connecting.
	surveyPatience = 3 * time.Second
	// farewell bounds the last writes of an agent that is stopping.
	farewell = 3 * time.Second
)

// reconcile calls sync from start on: whenever due rings, and until it succeeds.
func reconcile(ctx context.Context, start <-chan struct{}, due bell, log logr.Logger, sync func() error) {
	select {
	case <-ctx.Done():
		return
	case <-start:
	}
	for rest := minRest; ; {
		if err := sync(); err == nil {
			rest = minRest
		} else if ctx.Err() == nil {
			// A first failure is most often a cache that lags behind the last write.
			if rest > minRest {
				log.Error(err, "Cannot write to the API server; trying again")
			}
			rest = min(2*rest, maxRest)
			due.ring()
		}
		if !sleep(ctx, rest) {
			return
		}
		select {
		case <-ctx.Done():
			return
		case <-due:
		case <-time.After(recheck):
		}
	}
}

func keepCheckpoint(ctx context.Context, pods *roster.Roster, file string, log logr.Logger) {
	for {
		changed := pods.Changed()
		if err := pods.Save(file); err != nil {
			log.Error(err, "Cannot save the checkpoint")
		}
		if !sleep(ctx, minRest) {
			return
		}
		select {
		case <-ctx.Done():
			return
		case <-changed:
		}
	}
}

// sleep reports whether the time passed before ctx ended.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}
