// Package controllers holds the leading extender's loops. Each takes a step when the ledger has
// changed, or at a time that its last step named, and writes what a package with no client has decided.
package controllers

import (
	"context"
	"time"

	"golang.org/x/sync/errgroup"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/gpuslice/gpuslice/extender/internal/commit"
	"github.com/gpuslice/gpuslice/extender/internal/disruption"
	"github.com/gpuslice/gpuslice/extender/internal/ledger"
	"github.com/gpuslice/gpuslice/extender/internal/podstatus"
	"github.com/gpuslice/gpuslice/extender/internal/queue"
)

// Controllers is what the loops share.
type Controllers struct {
	API kubernetes.Interface
	// GPUSlice is the client of gpuslice's own kinds.
	GPUSlice rest.Interface
	// Namespace is the extender's own.
	Namespace string
	Ledger    *ledger.Ledger
	Queue     *queue.Queue
	Committer *commit.Committer
	Status    *podstatus.Writer
}

// follow takes steps until ctx ends, while this extender leads. Between two it rests for
// the gap, or longer after a slow step, so that no loop keeps the scheduler's requests waiting.
func (c Controllers) follow(ctx context.Context, gap time.Duration, step func(context.Context) (next time.Time, err error)) {
	for ctx.Err() == nil {
		changed, start := c.Ledger.Changed(), time.Now()
		var due <-chan time.Time
		if c.Committer.Leading() {
			next, err := step(ctx)
			if err != nil && ctx.Err() == nil {
				log.FromContext(ctx).Error(err, "A write failed, and will be tried again")
				next = time.Now().Add(time.Second)
			}
			if !next.IsZero() {
				due = time.After(time.Until(next))
			}
		}
		rested := time.After(max(gap, min(24*time.Since(start), time.Second)))
		select {
		case <-ctx.Done():
			return
		case <-changed:
		case <-due:
		}
		select {
		case <-ctx.Done():
		case <-rested:
		}
	}
}

// Schedule runs the queue, and carries out its decisions.
func (c Controllers) Schedule(ctx context.Context) {
	const gap = 20 * time.Millisecond
	executor := disruption.Executor{Core: c.API.CoreV1(), Status: c.Status, Refused: c.Queue.Refused}
	// The queue decides again on whatever fails.
	start := func(write func() error) {
		go func() {
			if err := ignoreOutdated(write()); err != nil && ctx.Err() == nil {
				log.FromContext(ctx).Error(err, "Could not evict or grow a pod")
			}
		}()
	}
	c.follow(ctx, gap, func(ctx context.Context) (time.Time, error) {
		term := c.Committer.Term()
		decisions := c.Queue.Schedule()
		c.Status.Want(decisions.Patches)
		for _, plan := range decisions.Evictions {
			start(func() error { return executor.Execute(ctx, plan) })
		}
		for _, growth := range decisions.Growths {
			start(func() error { return c.Committer.Grow(ctx, term, growth) })
		}
		return decisions.Next, nil
	})
}

// waiters returns none on a standby.
func (c Controllers) waiters() []queue.Waiter {
	if !c.Committer.Leading() {
		return nil
	}
	return c.Queue.Waiters()
}

// ignoreOutdated drops the error of a write to an object that has changed or gone, which the watch will show.
func ignoreOutdated(err error) error {
	if apierrors.IsConflict(err) {
		return nil
	}
	return client.IgnoreNotFound(err)
}

func newWriters() *errgroup.Group {
	var group errgroup.Group
	group.SetLimit(podstatus.Workers)
	return &group
}
