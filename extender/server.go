package extender

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/goccy/go-json"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/flowcontrol"
	"k8s.io/client-go/util/workqueue"
	"k8s.io/utils/clock"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/gpuslice/gpuslice/extender/internal/allocator"
	"github.com/gpuslice/gpuslice/extender/internal/ledger"
	"github.com/gpuslice/gpuslice/extender/internal/pack"
	"github.com/gpuslice/gpuslice/extender/internal/placement"
)

const (
	// maxRequestBytes holds the largest pod and the longest names of 15,000 nodes.
	maxRequestBytes = 8 << 20
	// answerTimeout is under the scheduler's httpTimeout, so that the scheduler gets our reason for a delay.
	answerTimeout = 25 * time.Second
	// requestTimeout bounds one request to the API server.
	requestTimeout = 10 * time.Second
	// writers is the number of pods that each loop patches at once.
	writers = 16
)

// server does the extender's I/O: it answers the scheduler, and writes what the allocator decides.
type server struct {
	client     kubernetes.Interface
	reflectors []*cache.Reflector
	// quotasUnknown is set until the GPUQuotas are listed, or the cluster is found to lack the kind.
	quotasUnknown atomic.Bool
	ledger        *ledger.Ledger
	evaluator     *placement.Evaluator
	allocator     *allocator.Allocator
	fence         *fence
	// unsettled holds the reservations whose Binding has an unknown outcome.
	unsettled workqueue.TypedRateLimitingInterface[*ledger.Assumption]
	metrics   *metrics
	// autoscaling has the ledger keep more of each pod and node.
	autoscaling bool
}

func newServer(client kubernetes.Interface, options Options) (*server, error) {
	evaluator, err := placement.NewEvaluator(pack.Strategy(options.Strategy))
	if err != nil {
		return nil, err
	}
	s := &server{client: client, ledger: ledger.New(), evaluator: evaluator, autoscaling: options.Autoscaling.enabled()}
	s.allocator = allocator.New(s.ledger, evaluator, clock.RealClock{})
	s.unsettled = workqueue.NewTypedRateLimitingQueue(workqueue.NewTypedItemExponentialFailureRateLimiter[*ledger.Assumption](100*time.Millisecond, 2*time.Second))
	s.fence = &fence{
		client: client, ledger: s.ledger, leases: client.CoordinationV1().Leases(options.Namespace), name: options.LeaseName,
		settle: s.unsettled.Add, grace: unrecordedGrace, writes: flowcontrol.NewTokenBucketRateLimiter(leaseWritesPerSecond, 1),
	}
	s.metrics = newMetrics(s)
	return s, nil
}

// run does the background work until ctx ends.
func (s *server) run(ctx context.Context) error {
	var group wait.Group
	for _, r := range s.reflectors {
		group.StartWithContext(ctx, r.RunWithContext)
	}
	group.Start(func() { wait.UntilWithContext(ctx, s.nominate, nominateInterval) })
	group.Start(func() { wait.UntilWithContext(ctx, newResizer(s).run, resizeInterval) })
	group.Start(func() { wait.UntilWithContext(ctx, s.fence.check, idleCheckInterval) })
	for range writers {
		group.Start(func() {
			for s.settleNext(ctx) {
			}
		})
	}
	context.AfterFunc(ctx, s.unsettled.ShutDown)
	group.Wait()
	return nil
}

func (s *server) httpServer() *http.Server {
	mux := http.NewServeMux()
	route(mux, s.metrics, "filter", s.filter)
	route(mux, s.metrics, "prioritize", s.prioritize)
	route(mux, s.metrics, "preempt", s.preempt)
	route(mux, s.metrics, "bind", s.bind)
	return &http.Server{
		Handler:           mux,
		ReadHeaderTimeout: 10 * time.Second,
		ReadTimeout:       answerTimeout + 5*time.Second,
		WriteTimeout:      answerTimeout + 5*time.Second,
		IdleTimeout:       2 * time.Minute,
	}
}

// synced returns nil once the watches have filled the ledger.
func (s *server) synced() error {
	if s.quotasUnknown.Load() {
		return errors.New("the extender has not yet listed " + quotaResource)
	}
	for _, r := range s.reflectors {
		if r.LastSyncResourceVersion() == "" {
			return fmt.Errorf("the extender has not yet listed %s", r.Name())
		}
	}
	return nil
}

func (s *server) awaitSync(ctx context.Context) error {
	// If the wait runs out, synced says what for.
	_ = await(ctx, func() bool { return s.synced() == nil })
	return s.synced()
}

// await waits for something that a watch brings about.
func await(ctx context.Context, happened func() bool) error {
	return wait.PollUntilContextCancel(ctx, 5*time.Millisecond, true, func(context.Context) (bool, error) { return happened(), nil })
}

// unavailableError is a failure that is not the request's fault.
type unavailableError struct{ error }

// route serves one verb. The scheduler drops the body of any answer but 200, so
// verbs put what users should read in their result, and errors are logged here.
func route[Args, Result any](mux *http.ServeMux, m *metrics, name string, verb func(context.Context, *Args) (Result, error)) {
	duration := m.requests.WithLabelValues(name)
	logger := log.Log.WithValues("verb", name)
	mux.HandleFunc("POST /"+name, func(w http.ResponseWriter, r *http.Request) {
		start := time.Now()
		defer func() { duration.Observe(time.Since(start).Seconds()) }()
		ctx, cancel := context.WithTimeout(log.IntoContext(r.Context(), logger), answerTimeout)
		defer cancel()

		var result Result
		args, err := readArgs[Args](w, r)
		if err == nil {
			result, err = verb(ctx, args)
		}
		if err != nil {
			logger.Info("Refused a request", "reason", err.Error())
			http.Error(w, err.Error(), statusOf(err))
			return
		}
		w.Header().Set("Content-Type", "application/json")
		if err := json.NewEncoder(w).Encode(result); err != nil {
			logger.V(1).Info("The scheduler did not take the answer", "reason", err.Error())
		}
	})
}

func readArgs[Args any](w http.ResponseWriter, r *http.Request) (*Args, error) {
	body := bytes.NewBuffer(make([]byte, 0, min(max(r.ContentLength, 0), maxRequestBytes)+bytes.MinRead))
	if _, err := body.ReadFrom(http.MaxBytesReader(w, r.Body, maxRequestBytes)); err != nil {
		return nil, fmt.Errorf("reading a request of at most %d bytes: %w", maxRequestBytes, err)
	}
	args := new(Args)
	if err := json.Unmarshal(body.Bytes(), args); err != nil {
		return nil, fmt.Errorf("the request is not the JSON of this verb's arguments: %w", err)
	}
	return args, nil
}

func statusOf(err error) int {
	if _, is := errors.AsType[*http.MaxBytesError](err); is {
		return http.StatusRequestEntityTooLarge
	}
	if _, is := errors.AsType[unavailableError](err); is {
		return http.StatusServiceUnavailable
	}
	return http.StatusBadRequest
}
