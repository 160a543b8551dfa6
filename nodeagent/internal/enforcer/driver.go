package enforcer

import (
	"context"
	"errors"
	"time"

	"github.com/gpuslice/gpuslice/nodeagent/internal/card"
	"github.com/gpuslice/gpuslice/nodeagent/internal/gpu"
)

// watchDriver opens the driver, and keeps a worker running for each card that it counts.
// It returns an error only if the agent must restart.
func (e *Enforcer) watchDriver(ctx context.Context) error {
	var driver gpu.Driver
	for {
		var err error
		if driver == nil {
			if driver, err = e.config.Open(); errors.Is(err, gpu.ErrReplaced) {
				return err
			} else if err == nil {
				go e.watchFaults(ctx, driver)
			}
		}
		count, version := 0, ""
		if err == nil {
			version = driver.Version()
			count, err = driver.Count()
		}

		e.mu.Lock()
		newlyFailing := err != nil && (e.driverErr == nil || !e.listed)
		e.listed, e.driverErr, e.version = true, err, version
		// A card that has left the count keeps its worker, and fails its probes.
		for len(e.workers) < count {
			e.workers = append(e.workers, e.startWorker(ctx, driver, len(e.workers)))
		}
		e.mu.Unlock()
		if newlyFailing {
			e.config.Log.Error(err, "The driver is not available; trying again")
		}
		e.config.Changed()
		// This asks every card, so it comes after their workers have started. Only this goroutine writes e.distances.
		if count > 1 && len(e.distances) != count {
			distances := driver.Distances(count)
			e.mu.Lock()
			e.distances = distances
			e.mu.Unlock()
			e.config.Changed()
		}

		wait := card.ProbeInterval
		if err != nil {
			wait = e.interval()
		}
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(wait):
		}
	}
}

func (e *Enforcer) watchFaults(ctx context.Context, driver gpu.Driver) {
	for ctx.Err() == nil {
		switch fault, err := driver.NextFault(); {
		case errors.Is(err, gpu.ErrUnsupported):
			e.config.Log.Info("The driver reports no events; only failing samples will mark a card unhealthy")
			return
		case err != nil:
			// A lost card can fail every wait. Its own samples tell which card it is.
			time.Sleep(time.Second)
		case fault != nil:
			e.config.Log.Info("The driver reported a fault", "card", fault.UUID, "xid", fault.Xid)
			e.offer(fault.UUID, card.Fault(*fault))
		}
	}
}
