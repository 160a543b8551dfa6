package nodeagent

import (
	"context"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/client-go/util/workqueue"
)

const (
	// A change is written after minBackoff, with all that came meanwhile. Each failure doubles the wait, up to maxBackoff.
	minBackoff, maxBackoff = 100 * time.Millisecond, 10 * time.Second
	// maxResync is the longest time before what has no watch, such as the CDI specs, is looked at again.
	maxResync = 10 * time.Second
)

// syncQueue is a work queue with a single key.
type syncQueue struct {
	workqueue.TypedRateLimitingInterface[struct{}]
	resync time.Duration
}

func newSyncQueue(resync time.Duration) syncQueue {
	backoff := workqueue.NewTypedItemExponentialFailureRateLimiter[struct{}](2*minBackoff, maxBackoff)
	return syncQueue{workqueue.NewTypedRateLimitingQueue(backoff), resync}
}

func (q syncQueue) trigger() { q.AddAfter(struct{}{}, minBackoff) }

// run calls sync after each trigger, and until it succeeds. When ctx ends it calls stop.
func (q syncQueue) run(ctx context.Context, log logr.Logger, sync, stop func(context.Context) error) {
	context.AfterFunc(ctx, q.ShutDown)
	for key, _ := q.Get(); ctx.Err() == nil; key, _ = q.Get() {
		if err := sync(ctx); err == nil {
			q.Forget(key)
			q.AddAfter(key, q.resync)
		} else if ctx.Err() == nil {
			// A first failure is most often a cache that lags behind the last write.
			if q.NumRequeues(key) > 0 {
				log.Error(err, "Cannot write to the API server; trying again")
			}
			q.AddRateLimited(key)
		}
		q.Done(key)
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), shutdownTimeout)
	defer cancel()
	if err := stop(ctx); err != nil {
		log.Error(err, "Stopping without the last write to the API server")
	}
}
