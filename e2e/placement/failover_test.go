package placement

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"syscall"
	"testing"

	coordinationv1 "k8s.io/api/coordination/v1"
	"k8s.io/utils/ptr"

	"github.com/gpuslice/gpuslice/e2e/internal/bookings"
	"github.com/gpuslice/gpuslice/e2e/internal/harness"
	"github.com/gpuslice/gpuslice/e2e/internal/sandbox"
)

// Three shares of 30% fill a card while the node's totals have room for more,
// so only the ledger stands between these bursts and an overbooked card.
const (
	thirdish     = 300
	podsPerNode  = 24
	cardsPerNode = 8
)

func fullNodes(t *testing.T, count int) *pool {
	return newPool(t, count, slices.Repeat([]int64{t4MiB}, cardsPerNode)...)
}

func TestAnExtenderKilledInABurstOverbooksNothing(t *testing.T) {
	const nodes = 5
	p := fullNodes(t, nodes)
	for round := range 2 {
		p.during(fmt.Sprint("round-", round, "-"), 70, func() {
			harness.Must(t, harness.Cluster.Stop(t.Context(), "extender-0", syscall.SIGKILL))
		})
		harness.Must(t, harness.Cluster.Resume("extender-0"))
	}
	p.settle(nodes * podsPerNode)
}

func TestLeadersKilledAgainAndAgainPlaceEveryPodThatFits(t *testing.T) {
	const nodes, rounds, pods = 41, 5, 1000
	p := fullNodes(t, nodes)
	replicas := pair(t)
	for round := range rounds {
		leader := replicas[round%2]
		// A leader that is only paused comes back with pods in hand, and competes with its successor.
		paused := round == 2
		p.during(fmt.Sprint("round-", round, "-"), pods/rounds, func() {
			if paused {
				signal(t, syscall.SIGSTOP, leader)
			} else {
				stop(t, syscall.SIGKILL, leader.Process, leader.KubeScheduler)
			}
		})
		expireLease(t)
		if paused {
			signal(t, syscall.SIGCONT, leader)
			p.awaitProgress(p.bound(), (round+1)*pods/rounds)
			stop(t, syscall.SIGKILL, leader.Process, leader.KubeScheduler)
		}
		harness.Must(t, errors.Join(harness.Cluster.Resume(leader.Process), harness.Cluster.Resume(leader.KubeScheduler)))
	}
	p.settle(nodes * podsPerNode)
}

func signal(t *testing.T, signal syscall.Signal, r sandbox.Replica) {
	t.Helper()
	harness.Must(t, errors.Join(harness.Cluster.Signal(r.Process, signal), harness.Cluster.Signal(r.KubeScheduler, signal)))
}

// during sends a burst, and strikes once some of it is bound.
func (p *pool) during(prefix string, count int, strike func()) {
	p.t.Helper()
	before := p.bound()
	sent := make(chan error, 1)
	go func() { sent <- p.send(prefix, count, bookings.Part(thirdish)) }()
	p.awaitProgress(before, before+count)
	strike()
	harness.Must(p.t, <-sent)
}

// awaitProgress waits until ten pods more than from are bound, or all.
func (p *pool) awaitProgress(from, all int) {
	p.t.Helper()
	harness.Eventually(p.t, "more pods to be bound", func(context.Context) error {
		if bound := p.bound(); bound < min(from+10, all) {
			return fmt.Errorf("%d are", bound)
		}
		return nil
	})
}

// pair runs a standby beside the leader for the length of a test.
func pair(t *testing.T) [2]sandbox.Replica {
	first := sandbox.Replica{Process: "extender-0", KubeScheduler: "scheduler-0"}
	// A pod that is bound shows that the first replica leads.
	p := newPool(t, 1, t4MiB)
	p.place(p.pod("first", bookings.Part(thirdish)))
	return [2]sandbox.Replica{first, standby(t, 1)}
}

// standby starts another replica, and stops it when the test ends.
func standby(t *testing.T, n int, extenderArgs ...string) sandbox.Replica {
	r, err := harness.Cluster.StartReplica(t.Context(), sandbox.Scheduler, n, extenderArgs...)
	harness.Must(t, err)
	t.Cleanup(func() { stop(t, syscall.SIGTERM, r.KubeScheduler, r.Process) })
	return r
}

// stop ends those of the processes that run.
func stop(t *testing.T, signal syscall.Signal, processes ...string) {
	t.Helper()
	for _, process := range processes {
		pid, err := harness.Cluster.PID(process)
		harness.Must(t, err)
		if pid != 0 {
			harness.Must(t, harness.Cluster.Stop(context.Background(), process, signal))
		}
	}
}

// expireLease cuts the schedulers' lease short, and waits for another to take
// it. A lease that is short of itself would also run out on a stalled machine.
func expireLease(t *testing.T) {
	t.Helper()
	var lease coordinationv1.Lease
	harness.Must(t, harness.Cluster.Client.Get(t.Context(), sandbox.Scheduler.Key(), &lease))
	holder := ptr.Deref(lease.Spec.HolderIdentity, "")
	harness.Eventually(t, "the standby to take the lease", func(ctx context.Context) error {
		if err := harness.Cluster.Client.Get(ctx, sandbox.Scheduler.Key(), &lease); err != nil {
			return err
		}
		if ptr.Deref(lease.Spec.HolderIdentity, "") != holder {
			return nil
		}
		lease.Spec.LeaseDurationSeconds = new(int32(1))
		return errors.Join(errors.New(holder+" holds it"), harness.Cluster.Client.Update(ctx, &lease))
	})
}
