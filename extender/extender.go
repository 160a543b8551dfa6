// Package extender is the scheduler extender of gpuslice. Called by a stock
// kube-scheduler, it picks a pod's node and cards, and writes the cards in the
// pod's Binding. It keeps no state of its own: its ledger is rebuilt from pods.
package extender

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/utils/clock"
	"sigs.k8s.io/controller-runtime/pkg/healthz"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	ctrlmetrics "sigs.k8s.io/controller-runtime/pkg/metrics"
	metricsserver "sigs.k8s.io/controller-runtime/pkg/metrics/server"

	"github.com/gpuslice/gpuslice/extender/internal/ledger"
	"github.com/gpuslice/gpuslice/extender/internal/pack"
)

// Options configures the extender.
type Options struct {
	// BindAddress is where the scheduler reaches it. Off loopback, TLS is required.
	BindAddress string
	TLS         TLSFiles
	// Namespace and LeaseName name the Lease that says which extender may bind.
	// All extenders of a cluster must name the same one.
	Namespace, LeaseName string
	// Strategy is how the gpuslice profile chooses: pack or best-fit.
	Strategy string
	// MetricsBindAddress and HealthProbeBindAddress are turned off by "0".
	MetricsBindAddress, HealthProbeBindAddress string
}

// TLSFiles names the PEM files for mutual TLS. They are read again when they change.
type TLSFiles struct {
	Cert, Key string
	// ClientCA signs the schedulers' certificates. Whoever has one of those can bind pods.
	ClientCA string
}

// Validate reports all that is wrong with the options, by the names of their flags.
func (o Options) Validate() error {
	var problems []error
	if strategy := pack.Strategy(o.Strategy); strategy != pack.Pack && strategy != pack.BestFit {
		problems = append(problems, fmt.Errorf("--strategy is %q: use %s or %s", o.Strategy, pack.Pack, pack.BestFit))
	}
	if o.Namespace == "" || o.LeaseName == "" {
		problems = append(problems, errors.New("--namespace and --lease-name must name the Lease that all extenders share"))
	}
	return errors.Join(append(problems, o.TLS.validate(o.BindAddress))...)
}

// Run serves the scheduler until ctx ends.
func Run(ctx context.Context, config *rest.Config, options Options) error {
	if err := options.Validate(); err != nil {
		return err
	}
	books, err := ledger.New(pack.Strategy(options.Strategy), clock.RealClock{})
	if err != nil {
		return err
	}
	protobuf := rest.CopyConfig(config)
	protobuf.ContentType = runtime.ContentTypeProtobuf
	client, err := kubernetes.NewForConfig(protobuf)
	if err != nil {
		return fmt.Errorf("making a client: %w", err)
	}
	feeds, err := newFeeds(config, client, books)
	if err != nil {
		return err
	}
	s := newServer(client, books, feeds.synced, options)
	if err := ctrlmetrics.Registry.Register(s.metrics); err != nil {
		return fmt.Errorf("registering metrics: %w", err)
	}
	defer ctrlmetrics.Registry.Unregister(s.metrics)

	mgr, err := manager.New(config, manager.Options{
		Metrics:                metricsserver.Options{BindAddress: options.MetricsBindAddress},
		HealthProbeBindAddress: options.HealthProbeBindAddress,
	})
	if err != nil {
		return err
	}
	if err := errors.Join(
		mgr.AddHealthzCheck("ping", healthz.Ping),
		mgr.AddReadyzCheck("watches", func(*http.Request) error { return feeds.synced() }),
	); err != nil {
		return err
	}

	listener, err := listen(ctx, options.BindAddress, options.TLS)
	if err != nil {
		return err
	}
	grace := 5 * time.Second
	verbs := &manager.Server{Name: "scheduler", Server: s.httpServer(), Listener: listener, ShutdownTimeout: &grace}

	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return mgr.Start(ctx) })
	group.Go(func() error { return verbs.Start(ctx) })
	group.Go(func() error { feeds.run(ctx); return nil })
	group.Go(func() error { s.callPods(ctx); return nil })
	group.Go(func() error { s.baton.watch(ctx); return nil })
	return group.Wait()
}
