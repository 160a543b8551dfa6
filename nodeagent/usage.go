package nodeagent

import (
	"context"
	"errors"
	"maps"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpuslice/gpuslice/nodeagent/internal/enforcer"
	"github.com/gpuslice/gpuslice/nodeagent/internal/podstore"
	"github.com/gpuslice/gpuslice/nodeagent/internal/usage"
)

// usageRecorder writes each pod's use on the pod, where its owner can read it and a later agent finds it.
type usageRecorder struct {
	*cluster
	pods      *podstore.Store
	cards     *enforcer.Enforcer
	idleAfter time.Duration
	// trackers is by pod UID. Only sync replaces it, and nothing modifies it.
	trackers atomic.Pointer[map[string]usage.Tracker]
}

func newUsageRecorder(c *cluster, pods *podstore.Store, cards *enforcer.Enforcer, idleAfter time.Duration) *usageRecorder {
	r := &usageRecorder{cluster: c, pods: pods, cards: cards, idleAfter: idleAfter}
	r.trackers.Store(&map[string]usage.Tracker{})
	return r
}

func (r *usageRecorder) sync(ctx context.Context) error {
	pods, cards, now := r.pods.Snapshot(), r.cards.Snapshot(), time.Now()
	if !cards.Settled || !pods.Synced() {
		return nil
	}
	trackers := maps.Clone(*r.trackers.Load())
	maps.DeleteFunc(trackers, func(uid string, _ usage.Tracker) bool { return pods.Pod(uid) == nil })
	var errs []error
	for _, pod := range pods.List() {
		object := &corev1.Pod{}
		err := r.cache.Get(ctx, client.ObjectKey{Namespace: pod.Namespace, Name: pod.Name}, object, client.UnsafeDisableDeepCopy)
		if err != nil || string(object.UID) != pod.UID || len(pod.Allocation.Containers) == 0 {
			errs = append(errs, client.IgnoreNotFound(err))
			continue
		}
		sample := usageSample(pod, cards, now)
		tracker, found := trackers[pod.UID]
		if !found {
			written := usage.ReportOf(object.Status.Conditions)
			// Of a pod that ran while no agent did, zeros would be no measurement.
			if pod.Ended && !sample.HasHeldMemory() && written.At.IsZero() {
				continue
			}
			tracker = usage.Start(written, sample)
		}
		trackers[pod.UID], err = r.writeIfDue(ctx, pod.Pod, tracker.Step(sample, r.idleAfter))
		errs = append(errs, err)
	}
	r.trackers.Store(&trackers)
	return errors.Join(errs...)
}

func (r *usageRecorder) writeIfDue(ctx context.Context, pod *podstore.Pod, tracker usage.Tracker) (usage.Tracker, error) {
	report, due := tracker.Due(time.Now())
	if !due {
		return tracker, nil
	}
	conditions, err := report.Conditions()
	if err == nil {
		err = r.setCondition(ctx, pod, conditions...)
	}
	if err != nil {
		return tracker, err
	}
	return tracker.Written(report), nil
}

func usageSample(pod podstore.PodState, cards enforcer.Snapshot, now time.Time) usage.Sample {
	sample := usage.Sample{Now: now, Ended: pod.Ended}
	for _, c := range pod.Allocation.Containers {
		totals := cards.Totals[enforcer.ContainerKey{PodUID: pod.UID, Name: c.Name}]
		container := usage.Container{Name: c.Name, Kills: int64(totals.Kills), Refusals: int64(totals.Refusals), Throttled: totals.Throttled}
		for _, grant := range c.Cards {
			card := usage.Card{UUID: grant.UUID}
			if state := cards.States[grant.UUID]; state != nil {
				card.Meter = state.Meter(pod.UID, c.Name)
			}
			container.Cards = append(container.Cards, card)
		}
		sample.Containers = append(sample.Containers, container)
	}
	return sample
}

// idleTimes returns how long each pod has been idle, by UID. It leaves out those of which that is unknown.
func (r *usageRecorder) idleTimes() map[string]time.Duration {
	times := map[string]time.Duration{}
	for uid, tracker := range *r.trackers.Load() {
		switch idle := tracker.Idle(); idle.Status {
		case corev1.ConditionTrue:
			times[uid] = time.Since(idle.Since)
		case corev1.ConditionFalse:
			times[uid] = 0
		}
	}
	return times
}
