// Package server answers the scheduler's four verbs over HTTP.
package server

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/goccy/go-json"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/gpuslice/gpuslice/extender/internal/commit"
	"github.com/gpuslice/gpuslice/extender/internal/ledger"
	"github.com/gpuslice/gpuslice/extender/internal/metrics"
	"github.com/gpuslice/gpuslice/extender/internal/queue"
	"github.com/gpuslice/gpuslice/extender/internal/watch"
)

const (
	// maxRequestBytes holds the largest pod and the longest names of 15,000 nodes.
	maxRequestBytes = 8 << 20
	// answerTimeout is under the scheduler's httpTimeout, so that the scheduler gets our reason for a delay.
	answerTimeout = 25 * time.Second
)

// Server turns the scheduler's requests into calls of the queue and the committer.
type Server struct {
	Watches   watch.Watches
	Ledger    *ledger.Ledger
	Queue     *queue.Queue
	Committer *commit.Committer
}

// HTTP returns a server that is yet to be started.
func (s Server) HTTP() *http.Server {
	mux := http.NewServeMux()
	route(mux, "filter", s.filter)
	route(mux, "prioritize", s.prioritize)
	route(mux, "preempt", s.preempt)
	route(mux, "bind", s.bind)
	return &http.Server{
		Handler:           mux,
		ReadHeaderTimeout: 10 * time.Second,
		ReadTimeout:       answerTimeout + 5*time.Second,
		WriteTimeout:      answerTimeout + 5*time.Second,
		IdleTimeout:       2 * time.Minute,
	}
}

// unavailableError is a failure that is not the request's fault.
type unavailableError struct{ error }

// route serves one verb. The scheduler drops the body of any answer but 200, so
// verbs put what users should read in their result, and errors are logged here.
func route[Args, Result any](mux *http.ServeMux, name string, verb func(context.Context, *Args) (Result, error)) {
	duration := metrics.Requests.WithLabelValues(name)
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
