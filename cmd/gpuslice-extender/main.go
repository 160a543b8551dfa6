// Command gpuslice-extender places GPU shares on behalf of a stock kube-scheduler.
package main

import (
	"errors"
	"flag"
	"fmt"
	"os"

	"k8s.io/klog/v2"
	"sigs.k8s.io/controller-runtime/pkg/client/config"
	"sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/log/zap"
	"sigs.k8s.io/controller-runtime/pkg/manager/signals"

	"github.com/gpuslice/gpuslice/api/version"
	"github.com/gpuslice/gpuslice/extender"
)

func main() {
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "gpuslice-extender:", err)
		os.Exit(1)
	}
}

func run() error {
	var options extender.Options
	flag.StringVar(&options.BindAddress, "bind-address", "127.0.0.1:8888", "Where the scheduler reaches the extender. Off loopback, the three TLS flags are required.")
	flag.StringVar(&options.TLS.Cert, "tls-cert-file", "", "The extender's certificate, in PEM.")
	flag.StringVar(&options.TLS.Key, "tls-private-key-file", "", "The key of that certificate, in PEM.")
	flag.StringVar(&options.TLS.ClientCA, "client-ca-file", "", "The authority that signs the schedulers' certificates and no others, in PEM.")
	flag.StringVar(&options.Namespace, "namespace", "gpuslice-system", "The namespace of the Lease that says which extender may bind.")
	flag.StringVar(&options.LeaseName, "lease-name", "gpuslice-extender", "The name of that Lease. All extenders of a cluster must name the same one.")
	flag.StringVar(&options.Strategy, "strategy", "pack", "How the gpuslice profile chooses: pack or best-fit.")
	flag.StringVar(&options.MetricsBindAddress, "metrics-bind-address", ":8080", `Where /metrics is served, or "0".`)
	flag.StringVar(&options.HealthProbeBindAddress, "health-probe-bind-address", ":8081", `Where /healthz and /readyz are served, or "0".`)
	qps := flag.Float64("kube-api-qps", 500, "The most requests a second to the API server.")
	burst := flag.Int("kube-api-burst", 1000, "The most requests at once above that rate.")
	showVersion := flag.Bool("version", false, "Print the version and exit.")
	var logging zap.Options
	logging.BindFlags(flag.CommandLine)
	flag.Parse()

	switch {
	case *showVersion:
		fmt.Println(version.String())
		return nil
	case flag.NArg() > 0:
		return fmt.Errorf("unexpected argument %q: there are only flags", flag.Arg(0))
	case !(*qps > 0) || *burst <= 0:
		return errors.New("--kube-api-qps and --kube-api-burst must be above zero")
	}
	if err := options.Validate(); err != nil {
		return err
	}
	logger := zap.New(zap.UseFlagOptions(&logging))
	log.SetLogger(logger)
	klog.SetLogger(logger)

	cluster, err := config.GetConfig()
	if err != nil {
		return fmt.Errorf("finding the cluster: %w", err)
	}
	cluster.QPS, cluster.Burst = float32(*qps), *burst
	logger.Info("Starting", "version", version.String(), "strategy", options.Strategy)
	return extender.Run(signals.SetupSignalHandler(), cluster, options)
}
