// Package nodeagent is the part of gpuslice that runs on each GPU node. It
// publishes the node's cards, hands each container the cards that it was
// given, and holds it to its share from outside.
//
// Holding shares never waits for the API server: this package only feeds the
// internal ones with pods, and publishes what they find.
package nodeagent

import (
	"cmp"
	"context"
	"errors"
	"path/filepath"
	"time"

	"github.com/go-logr/logr"
	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/rest"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/nodeagent/internal/card"
	"github.com/gpuslice/gpuslice/nodeagent/internal/cgroup"
	"github.com/gpuslice/gpuslice/nodeagent/internal/cuda"
	"github.com/gpuslice/gpuslice/nodeagent/internal/enforcer"
	"github.com/gpuslice/gpuslice/nodeagent/internal/gate/launcher"
	"github.com/gpuslice/gpuslice/nodeagent/internal/gpu"
	"github.com/gpuslice/gpuslice/nodeagent/internal/nri"
	"github.com/gpuslice/gpuslice/nodeagent/internal/podstore"
	"github.com/gpuslice/gpuslice/nodeagent/internal/selftest"
)

const (
	// checkpointFile is read by later releases, so its name must not change.
	checkpointFile = "roster.json"
	// probeTimeout is how long a hung card can keep the NRI plugin from connecting.
	probeTimeout = 3 * time.Second
	// shutdownTimeout bounds the last writes of an agent that is stopping.
	shutdownTimeout = 3 * time.Second
)

// RunHelperIfAsked must be the first call of a program that calls Run, which starts the program
// again as the CUDA process of the gate's self-test. In that process it does not return.
func RunHelperIfAsked() { cuda.MainIfAsked() }

// Run runs the agent until ctx ends, and leaves no process paused.
func Run(ctx context.Context, config *rest.Config, o Options, log logr.Logger) error {
	if err := o.Validate(); err != nil {
		return err
	}
	cgroups := cgroup.Open(o.cgroupRoot)
	if err := cgroups.ThawAll(); err != nil {
		log.Error(err, "Cannot thaw all that an earlier run left paused")
	}
	pods := podstore.New()
	checkpoint := filepath.Join(o.stateDir, checkpointFile)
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

	nodeQueue, podsQueue := newSyncQueue(min(maxResync, o.heartbeatInterval/3)), newSyncQueue(maxResync)
	// Usage has a queue of its own, so that its many writes delay no news of a kill.
	usageQueue := newSyncQueue(maxResync)
	changed := func() { nodeQueue.trigger(); podsQueue.trigger(); usageQueue.trigger() }
	notices := newNotifier(cluster, pods, podsQueue, log)
	unifiedMiB, _ := o.unifiedMemoryMiB()
	gates := launcher.New(launcher.Config{DriverRoot: cmp.Or(o.nodeDriverRoot, o.driverRoot), OnNode: true})
	cards := enforcer.New(enforcer.Config{
		Config:       card.Config{Interval: o.interval, FaultQuiet: o.faultQuiet, UnifiedMemoryMiB: unifiedMiB, Gate: o.gate == gateAuto},
		IdleInterval: o.idleInterval, Open: (&gpu.Library{Root: o.driverRoot}).Open, Cgroups: cgroups, Pods: pods,
		Gates: gates, SelfTest: &selftest.Tester{Gates: gates, DriverRoot: o.driverRoot, OnNode: true, Dir: o.selfTestDir},
		Report: notices.report, Changed: changed, Log: log,
	})
	cards.SetGateErr(launcher.Supported())
	devices := newDeviceChecker(o, cgroups, notices.report)
	hooks := nri.Config{
		Socket: o.nriSocket, Pods: pods, Cgroups: cgroups, SetLimits: cards.SetLimits, Gates: gates, Report: notices.report, Log: log,
		DeviceNames: share.DeviceNames(o.deviceNames), CheckDevices: devices.Check,
		Gate: cards.Gate, Fraction: cards.Fraction, TakesRules: func(err error) { cards.SetGateErr(cmp.Or(launcher.Supported(), err)) },
		Changed: func(connected bool) { cards.SetNRI(connected); changed() },
	}
	if o.usesCDI() {
		hooks.CDIKind = o.cdiKind
	}
	plugin := nri.New(hooks)
	node := newPublisher(cluster, o, pods, cards, plugin)
	usage := newUsageRecorder(cluster, pods, cards, o.idleAfter)
	if err := node.cordons.load(); err != nil {
		log.Error(err, "Starting without the cordons that an earlier run kept")
	}

	group, ctx := errgroup.WithContext(ctx)
	background := func(run func()) { group.Go(func() error { run(); return nil }) }
	if err := node.cordons.follow(ctx, cluster.cache, log); err != nil {
		return err
	}
	group.Go(func() error { return cards.Run(ctx) })
	group.Go(func() error { return cluster.watch(ctx, pods, changed, log) })
	group.Go(func() error { return serve(ctx, o.metricsAddress, metricsHandler(pods, cards, usage, plugin)) })
	group.Go(func() error { return serve(ctx, o.healthAddress, healthHandler(cards.Alive, node.ready)) })
	background(func() {
		// A container that is created before its card is probed would be refused, or get no limit in the driver.
		_ = wait.PollUntilContextTimeout(ctx, 10*time.Millisecond, probeTimeout, true, func(context.Context) (bool, error) {
			return cards.Snapshot().Probed, nil
		})
		plugin.Run(ctx)
	})
	background(func() {
		podsQueue.run(ctx, log, func(ctx context.Context) error {
			return errors.Join(notices.sync(ctx, cards.Snapshot()), cluster.checkDevices(ctx, pods.Snapshot(), devices))
		}, notices.syncOverruns)
	})
	background(func() { nodeQueue.run(ctx, log, node.sync, node.markStopped) })
	background(func() { usageQueue.run(ctx, log, usage.sync, usage.sync) })
	if o.stateDir != "" {
		background(func() { keepCheckpoint(ctx, pods, checkpoint, log) })
	}
	return group.Wait()
}

// keepCheckpoint saves the pods after each change.
func keepCheckpoint(ctx context.Context, pods *podstore.Store, file string, log logr.Logger) {
	wait.NonSlidingUntilWithContext(ctx, func(ctx context.Context) {
		snapshot := pods.Snapshot()
		if err := snapshot.Save(file); err != nil {
			log.Error(err, "Cannot save the checkpoint")
		}
		select {
		case <-ctx.Done():
		case <-snapshot.Outdated():
		}
	}, minBackoff)
}
