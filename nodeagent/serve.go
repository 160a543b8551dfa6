package nodeagent

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/gpuslice/gpuslice/nodeagent/internal/enforcer"
	"github.com/gpuslice/gpuslice/nodeagent/internal/nri"
	"github.com/gpuslice/gpuslice/nodeagent/internal/podstore"
)

const (
	requestTimeout = 10 * time.Second
	maxRequestSize = 16 << 10
	maxScrapes     = 4
)

func metricsHandler(pods *podstore.Store, cards *enforcer.Enforcer, usage *usageRecorder, plugin *nri.Plugin) http.Handler {
	registry := prometheus.NewRegistry()
	collect := func(out chan<- prometheus.Metric) {
		scrape(out).node(pods.Snapshot(), cards.Snapshot(), usage.idleTimes(), plugin.Err() == nil)
	}
	registry.MustRegister(prometheus.CollectorFunc(collect), collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{MaxRequestsInFlight: maxScrapes, ErrorHandling: promhttp.ContinueOnError}))
	return mux
}

func healthHandler(alive, ready func() error) http.Handler {
	mux := http.NewServeMux()
	for path, check := range map[string]func() error{"GET /healthz": alive, "GET /readyz": ready} {
		mux.HandleFunc(path, func(w http.ResponseWriter, _ *http.Request) {
			if err := check(); err != nil {
				http.Error(w, err.Error(), http.StatusServiceUnavailable)
				return
			}
			fmt.Fprintln(w, "ok")
		})
	}
	return mux
}

// serve answers at address until ctx ends. The address "0" serves nothing.
func serve(ctx context.Context, address string, handler http.Handler) error {
	if address == "0" {
		return nil
	}
	server := &http.Server{
		Addr: address, Handler: http.MaxBytesHandler(handler, maxRequestSize), MaxHeaderBytes: maxRequestSize,
		ReadTimeout: requestTimeout, WriteTimeout: requestTimeout, IdleTimeout: 2 * time.Minute,
	}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	if err := server.ListenAndServe(); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}
