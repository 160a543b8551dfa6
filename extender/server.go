package extender

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/goccy/go-json"
	"k8s.io/client-go/kubernetes"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/gpuslice/gpuslice/extender/internal/ledger"
)

const (
	// maxRequestBytes holds the largest pod and the longest names of 15,000 nodes.
	maxRequestBytes = 8 << 20
	// answerTimeout is under the scheduler's httpTimeout, so that it hears why it waited.
	answerTimeout = 25 * time.Second
)

// server answers the scheduler from the ledger, and writes what the ledger decides.
type server struct {
	client kubernetes.Interface
	books  *ledger.Ledger
	// synced returns nil once the watches have filled the ledger.
	synced  func() error
	baton   *baton
	metrics *metrics
}

func newServer(client kubernetes.Interface, books *ledger.Ledger, synced func() error, options Options) *server {
	s := &server{client: client, books: books, synced: synced}
	s.baton = &baton{leases: client.CoordinationV1().Leases(options.Namespace), name: options.LeaseName, fence: s.fence}
	s.metrics = newMetrics(books, s.baton)
	return s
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

func (s *server) awaitSync(ctx context.Context) error {
	if s.synced() != nil {
		// If the wait runs out, synced says what for.
		_ = await(ctx, func() bool { return s.synced() == nil })
	}
	return s.synced()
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
