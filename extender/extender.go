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

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/healthz"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	ctrlmetrics "sigs.k8s.io/controller-runtime/pkg/metrics"
	metricsserver "sigs.k8s.io/controller-runtime/pkg/metrics/server"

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
	// LostCardTimeout is how long after its card is lost a pod that has a controller is evicted. Zero evicts none.
	LostCardTimeout time.Duration
	Autoscaling     AutoscalingOptions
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
	if o.LostCardTimeout < 0 {
		problems = append(problems, fmt.Errorf("--lost-card-timeout is %v: use a time such as 5m, or 0 to evict no pod", o.LostCardTimeout))
	}
	return errors.Join(append(problems, o.Autoscaling.validate(), o.TLS.validate(o.BindAddress))...)
}

// Run serves the scheduler until ctx ends.
func Run(ctx context.Context, config *rest.Config, options Options) error {
	if err := options.Validate(); err != nil {
		return err
	}
	protobuf := rest.CopyConfig(config)
	protobuf.ContentType = runtime.ContentTypeProtobuf
	client, err := kubernetes.NewForConfig(protobuf)
	if err != nil {
		return fmt.Errorf("making a client: %w", err)
	}
	gpuslice, err := gpusliceClient(config)
	if err != nil {
		return fmt.Errorf("making a client for GPUNodes: %w", err)
	}
	s, err := newServer(client, options)
	if err != nil {
		return err
	}
	defer s.unsettled.ShutDown()
	s.reflectors = s.newReflectors(gpuslice)
	s.quotasUnknown.Store(true)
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
	listener, err := listen(ctx, options.BindAddress, options.TLS)
	if err != nil {
		return err
	}
	defer listener.Close()
	if err := errors.Join(
		mgr.AddHealthzCheck("ping", healthz.Ping),
		mgr.AddReadyzCheck("watches", func(*http.Request) error { return s.synced() }),
		mgr.Add(&manager.Server{Name: "scheduler", Server: s.httpServer(), Listener: listener, ShutdownTimeout: new(5 * time.Second)}),
		mgr.Add(manager.RunnableFunc(s.run)),
		mgr.Add(manager.RunnableFunc(func(ctx context.Context) error { s.watchQuotas(ctx, gpuslice); return nil })),
		mgr.Add(manager.RunnableFunc(func(ctx context.Context) error { s.reportQuotas(ctx, gpuslice); return nil })),
		mgr.Add(manager.RunnableFunc(func(ctx context.Context) error { s.monitorAgents(ctx, gpuslice, options.Namespace); return nil })),
		mgr.Add(manager.RunnableFunc(func(ctx context.Context) error { s.evictFromLostCards(ctx, options.LostCardTimeout); return nil })),
		mgr.Add(manager.RunnableFunc(func(ctx context.Context) error { s.autoscale(ctx, options.Namespace, options.Autoscaling); return nil })),
	); err != nil {
		return err
	}
	return mgr.Start(ctx)
}
