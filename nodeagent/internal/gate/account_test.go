package gate

import (
	"errors"
	"math"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gpuslice/gpuslice/nodeagent/internal/gate/call"
	"github.com/gpuslice/gpuslice/nodeagent/internal/gpu"
)

const (
	miB            = 1 << 20
	ours, stranger = 10, 11
)

func isOurs(pid int) bool { return pid == ours }

func holding(used func() uint64) *account {
	return &account{timeout: useTimeout, list: func() ([]gpu.Process, error) {
		return []gpu.Process{{PID: ours, Bytes: used()}, {PID: stranger, Bytes: 5000 * miB}}, nil
	}}
}

func ask(a *account, bytes uint64, underWay func() bool) verdict {
	return askSince(time.Now(), a, bytes, underWay)
}

func askSince(arrived time.Time, a *account, bytes uint64, underWay func() bool) verdict {
	v, _ := a.admit(&grant{bytes: bytes, arrived: arrived, underWay: underWay}, Limit{Bytes: 110 * miB, Reserve: 10 * miB}, isOurs)
	return v
}

func returned() bool { return false }

func TestAnAllocationMustFitInWholePagesBesideTheReserve(t *testing.T) {
	for _, tc := range []struct {
		used, bytes uint64
		want        verdict
	}{
		{0, 100 * miB, granted}, {0, 100*miB + 1, refused}, {60 * miB, 40 * miB, granted}, {60 * miB, 42 * miB, refused},
		{99 * miB, 1, refused}, {200 * miB, 1, refused}, {0, math.MaxUint64, refused},
	} {
		if got := ask(holding(func() uint64 { return tc.used }), tc.bytes, returned); got != tc.want {
			t.Errorf("%+v: got %v", tc, got)
		}
	}
}

func TestTheViewIsTheShareAndWhatIsLeftOfIt(t *testing.T) {
	for used, free := range map[uint64]uint64{0: 100, 30: 70, 105: 0} {
		got := holding(func() uint64 { return used * miB }).view(Limit{Bytes: 110 * miB, Reserve: 10 * miB}, isOurs)
		if want := (call.View{Total: 110 * miB, Free: free * miB}); got != want {
			t.Errorf("with %d MiB used: got %+v, want %+v", used, got, want)
		}
	}
}

func TestAnAllocationUnderWayIsCountedExactlyOnce(t *testing.T) {
	for name, tc := range map[string]struct {
		// The first allocation, of 50 MiB, adds this much after a second, and returns after 1.5.
		adds, second uint64
		want         verdict
	}{
		"the second fits beside it":       {50, 50, granted},
		"the second does not fit":         {50, 52, refused},
		"the driver fails the first call": {0, 100, granted},
	} {
		synctest.Test(t, func(t *testing.T) {
			start := time.Now()
			a := holding(func() uint64 { return min(uint64(time.Since(start)/time.Second), 1) * tc.adds * miB })
			ask(a, 50*miB, func() bool { return time.Since(start) < 1500*time.Millisecond })
			time.Sleep(time.Second)
			if got := ask(a, tc.second*miB, returned); got != tc.want {
				t.Errorf("%s: got %v, want %v", name, got, tc.want)
			}
		})
	}
}

func TestRacingThreadsFillTheShareAndNeverPassIt(t *testing.T) {
	var used atomic.Uint64
	a := holding(used.Load)
	a.timeout = time.Minute
	var threads sync.WaitGroup
	for seed := range uint64(8) {
		threads.Go(func() {
			for random := rand.New(rand.NewPCG(seed, 0)); ; {
				var done atomic.Bool
				if ask(a, 4*miB, func() bool { return !done.Load() }) != granted {
					return
				}
				time.Sleep(time.Duration(random.IntN(2000)) * time.Microsecond)
				used.Add(4 * miB)
				time.Sleep(time.Duration(random.IntN(2000)) * time.Microsecond)
				done.Store(true)
			}
		})
	}
	threads.Wait()
	if got := used.Load(); got != 100*miB {
		t.Errorf("the threads hold %d MiB of 100", got/miB)
	}
}

func TestALongQueueThatMovesLetsNothingThroughUnchecked(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		// All arrive at once. Each takes the whole share, and the driver fails it after a second.
		a, arrived := holding(func() uint64 { return 0 }), time.Now()
		for n := range 8 {
			returns := arrived.Add(time.Duration(n+1) * time.Second)
			if got := askSince(arrived, a, 100*miB, func() bool { return time.Now().Before(returns) }); got != granted {
				t.Errorf("call %d: got %v", n, got)
			}
		}
	})
}

func TestWhileNVMLHangsOnlyTheFirstCallWaits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		recovered, calls := make(chan struct{}), 0
		a := holding(func() uint64 { calls++; <-recovered; return 100 * miB })
		start := time.Now()
		for range 3 {
			if got := ask(a, 50*miB, returned); got != unchecked {
				t.Errorf("got %v", got)
			}
		}
		if got := ask(a, 102*miB, returned); got != refused {
			t.Errorf("more than the whole share got %v", got)
		}
		synctest.Wait()
		if took := time.Since(start); took != useTimeout || calls != 1 {
			t.Errorf("it took %v, and %d calls hang", took, calls)
		}
		close(recovered)
		synctest.Wait()
		if got := ask(a, 50*miB, returned); got != refused {
			t.Errorf("once NVML answers again, got %v", got)
		}
	})
}

func TestACallIsLetThroughWhenTheUseCannotBeKnown(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		failing := &account{timeout: useTimeout, list: func() ([]gpu.Process, error) { return nil, errors.New("unknown error") }}
		if got := ask(failing, 50*miB, returned); got != unchecked {
			t.Errorf("when NVML fails, got %v", got)
		}
		a := holding(func() uint64 { return 0 })
		ask(a, 60*miB, func() bool { return true })
		if got := ask(a, 60*miB, returned); got != unchecked {
			t.Errorf("behind a call that never returns, got %v", got)
		}
	})
}
