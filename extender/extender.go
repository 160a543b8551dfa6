// Package extender is the scheduler extender of gpuslice. Called by a stock
// kube-scheduler, it picks a pod's node and cards, and writes the cards in the
// pod's Binding. It keeps no state of its own: its ledger is rebuilt from pods.
package extender

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"slices"
	"time"

	schedulingv1beta1 "k8s.io/api/scheduling/v1beta1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/utils/clock"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/healthz"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	ctrlmetrics "sigs.k8s.io/controller-runtime/pkg/metrics"
	metricsserver "sigs.k8s.io/controller-runtime/pkg/metrics/server"

	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/extender/internal/autoscale"
	"github.com/gpuslice/gpuslice/extender/internal/commit"
	"github.com/gpuslice/gpuslice/extender/internal/controllers"
	"github.com/gpuslice/gpuslice/extender/internal/ledger"
	"github.com/gpuslice/gpuslice/extender/internal/pack"
	"github.com/gpuslice/gpuslice/extender/internal/podstatus"
	"github.com/gpuslice/gpuslice/extender/internal/queue"
	"github.com/gpuslice/gpuslice/extender/internal/server"
	"github.com/gpuslice/gpuslice/extender/internal/watch"
)

// Options configures the extender.
type Options struct {
	// BindAddress is where the scheduler reaches it. Off loopback, TLS is required.
	BindAddress string
	TLS         server.TLSFiles
	// Namespace and LeaseName name the Lease that says which extender may bind.
	// All extenders of a cluster must name the same one.
	Namespace, LeaseName string
	// Strategy is how the gpuslice profile chooses: pack or best-fit.
	Strategy string
	// LostCardTimeout is how long after its card is lost a pod that has a controller is evicted. Zero evicts none.
	LostCardTimeout time.Duration
	// ReserveAfter is how long a pod waits before a place is kept for it. Zero keeps none.
	ReserveAfter time.Duration
	Autoscaling  AutoscalingOptions
	// MetricsBindAddress and HealthProbeBindAddress are turned off by "0".
	MetricsBindAddress, HealthProbeBindAddress string
}

// AutoscalingOptions configures the work with node autoscalers.
type AutoscalingOptions struct {
	// Template names the PodTemplate of stand-in pods, in the extender's namespace. Empty turns autoscaling off.
	Template string
	autoscale.ScaleUp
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
	if o.ReserveAfter < 0 {
		problems = append(problems, fmt.Errorf("--reserve-after is %v: use a time such as 15m, or 0 to keep no place", o.ReserveAfter))
	}
	if a := o.Autoscaling; a.Template != "" && a.MaxStandIns < 1 {
		problems = append(problems, fmt.Errorf("--max-stand-ins is %d: use 1 or more", a.MaxStandIns))
	}
	if a := o.Autoscaling; a.Template != "" && (a.Backoff < time.Second || a.Backoff > 24*time.Hour) {
		problems = append(problems, fmt.Errorf("--scale-up-backoff is %v: use a time from 1s to 24h, such as 5m", a.Backoff))
	}
	return errors.Join(append(problems, o.TLS.Validate(o.BindAddress))...)
}

// Run serves the scheduler until ctx ends.
func Run(ctx context.Context, config *rest.Config, options Options) error {
	if err := options.Validate(); err != nil {
		return err
	}
	c, err := newControllers(config, options)
	if err != nil {
		return err
	}
	mgr, err := manager.New(config, manager.Options{
		Metrics:                metricsserver.Options{BindAddress: options.MetricsBindAddress},
		HealthProbeBindAddress: options.HealthProbeBindAddress,
	})
	if err != nil {
		return err
	}
	listener, err := server.Listen(ctx, options.BindAddress, options.TLS)
	if err != nil {
		return err
	}
	defer listener.Close()

	autoscaling := options.Autoscaling.Template != ""
	watches, err := newWatches(c, autoscaling)
	if err != nil {
		return err
	}
	verbs := server.Server{Watches: watches, Ledger: c.Ledger, Queue: c.Queue, Committer: c.Committer}
	errs := []error{
		ctrlmetrics.Registry.Register(c.Gauges(autoscaling)),
		mgr.AddHealthzCheck("ping", healthz.Ping),
		mgr.AddReadyzCheck("watches", func(*http.Request) error { return watches.Synced() }),
		mgr.Add(&manager.Server{Name: "scheduler", Server: verbs.HTTP(), Listener: listener, ShutdownTimeout: new(5 * time.Second)}),
	}
	loops := []func(context.Context){watches.Run, c.Status.Run, c.Schedule, c.ReportQuotas, c.MonitorAgents, func(ctx context.Context) {
		if watches.AwaitSync(ctx) == nil {
			c.Committer.Run(ctx)
		}
	}}
	if autoscaling {
		loops = append(loops, func(ctx context.Context) { c.Autoscale(ctx, options.Autoscaling.Template, options.Autoscaling.ScaleUp) })
	}
	for _, loop := range loops {
		errs = append(errs, mgr.Add(manager.RunnableFunc(func(ctx context.Context) error {
			loop(ctx)
			return nil
		})))
	}
	if err := errors.Join(errs...); err != nil {
		return err
	}
	return mgr.Start(ctx)
}

// CleanUpAutoscaling removes what autoscaling has written to nodes and pods, once its template is gone.
func CleanUpAutoscaling(ctx context.Context, config *rest.Config, options Options) error {
	c, err := newControllers(config, options)
	if err != nil {
		return err
	}
	return c.CleanUpAutoscaling(ctx, options.Autoscaling.Template)
}

func newControllers(config *rest.Config, options Options) (c controllers.Controllers, err error) {
	c.Namespace, c.Ledger = options.Namespace, ledger.New()
	protobuf := rest.CopyConfig(config)
	protobuf.ContentType = runtime.ContentTypeProtobuf
	if c.API, err = kubernetes.NewForConfig(protobuf); err != nil {
		return c, fmt.Errorf("making a client: %w", err)
	}
	if c.GPUSlice, err = gpusliceClient(config); err != nil {
		return c, fmt.Errorf("making a client for GPUNodes: %w", err)
	}
	c.Queue, err = queue.New(c.Ledger, clock.RealClock{}, queue.Options{
		Strategy: pack.Strategy(options.Strategy), LostCardTimeout: options.LostCardTimeout, ReserveAfter: options.ReserveAfter,
	})
	// No two extenders can listen at one address of one host.
	host, hostErr := os.Hostname()
	c.Status = podstatus.NewWriter(c.API.CoreV1().RESTClient())
	c.Committer = commit.New(c.API, c.Ledger, c.Queue, c.Status, types.NamespacedName{Namespace: options.Namespace, Name: options.LeaseName}, host+"_"+options.BindAddress)
	return c, errors.Join(err, hostErr)
}

func gpusliceClient(config *rest.Config) (*rest.RESTClient, error) {
	scheme := runtime.NewScheme()
	if err := v1alpha1.AddToScheme(scheme); err != nil {
		return nil, err
	}
	config = rest.CopyConfig(config)
	config.APIPath, config.GroupVersion = "/apis", &v1alpha1.GroupVersion
	config.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
	return rest.RESTClientFor(config)
}

func newWatches(c controllers.Controllers, autoscaling bool) (watch.Watches, error) {
	core, l := c.API.CoreV1().RESTClient(), c.Ledger
	newPod, newNode := ledger.NewPod, ledger.NewNode
	if autoscaling {
		newPod, newNode = autoscale.NewPod, autoscale.NewNode
	}
	watches := watch.Watches{
		watch.New(watch.Source{API: core, Resource: "pods", Fields: watch.LivePods}, newPod, l.Pods),
		watch.New(watch.Source{API: core, Resource: "nodes"}, newNode, l.Nodes),
		watch.New(watch.Source{API: core, Resource: "namespaces"}, ledger.NewNamespace, l.Namespaces),
		watch.New(watch.Source{API: core, Resource: "persistentvolumeclaims"}, ledger.NewClaim, l.Claims),
		watch.New(watch.Source{API: core, Resource: "persistentvolumes"}, ledger.NewVolume, l.Volumes),
		watch.New(watch.Source{API: c.API.PolicyV1().RESTClient(), Resource: "poddisruptionbudgets"}, ledger.NewBudget, l.Budgets),
		watch.New(watch.Source{API: c.GPUSlice, Resource: "gpunodes"}, ledger.NewInventory, l.Inventories),
		watch.New(watch.Source{API: c.GPUSlice, Resource: "gpuquotas"}, ledger.NewQuota, l.Quotas),
	}
	// Kubernetes serves PodGroups from 1.37, and only behind a feature gate.
	groups := watch.Source{API: c.API.SchedulingV1beta1().RESTClient(), Resource: "podgroups"}
	served, err := c.API.Discovery().ServerResourcesForGroupVersion(schedulingv1beta1.SchemeGroupVersion.String())
	if err == nil && slices.ContainsFunc(served.APIResources, func(r metav1.APIResource) bool { return r.Name == groups.Resource }) {
		watches = append(watches, watch.New(groups, ledger.NewGroup, l.Groups))
	}
	return watches, client.IgnoreNotFound(err)
}
