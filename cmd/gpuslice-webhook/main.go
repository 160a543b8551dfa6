// Command gpuslice-webhook is the admission webhook of gpuslice.
package main

import (
	"flag"
	"fmt"
	"os"

	"k8s.io/klog/v2"
	"sigs.k8s.io/controller-runtime/pkg/client/config"
	"sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/log/zap"
	"sigs.k8s.io/controller-runtime/pkg/manager/signals"

	"github.com/gpuslice/gpuslice/api/version"
	"github.com/gpuslice/gpuslice/webhook"
)

func main() {
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "gpuslice-webhook:", err)
		os.Exit(1)
	}
}

func run() error {
	var options webhook.Options
	flag.StringVar(&options.ConfigFile, "config", "", "A WebhookConfiguration file. Without one, the defaults apply.")
	flag.StringVar(&options.Namespace, "namespace", "", "The namespace of the Service and the Secret.")
	flag.StringVar(&options.Service, "service", "gpuslice-webhook", "The Service by which the API server calls.")
	flag.StringVar(&options.Secret, "secret", "gpuslice-webhook-tls", "The Secret that holds the serving certificate.")
	flag.StringVar(&options.WebhookConfiguration, "webhook-configuration", "00-gpuslice", "The name of the mutating and of the validating webhook configuration.")
	flag.BoolVar(&options.IssueCertificate, "issue-certificate", true, "Issue and renew the certificate. If false, something else must fill the Secret.")
	flag.StringVar(&options.Host, "host", "", "The address for admission requests. Empty means all of them.")
	flag.IntVar(&options.Port, "port", 9443, "The port for admission requests.")
	flag.StringVar(&options.MetricsAddress, "metrics-bind-address", ":8080", `The address of /metrics. "0" turns it off.`)
	flag.StringVar(&options.HealthAddress, "health-probe-bind-address", ":8081", `The address of /healthz and /readyz. "0" turns it off.`)
	printVersion := flag.Bool("version", false, "Print the version and exit.")
	var logging zap.Options
	logging.BindFlags(flag.CommandLine)
	flag.Parse()
	if *printVersion {
		fmt.Println(version.String())
		return nil
	}
	if flag.NArg() > 0 {
		return fmt.Errorf("unexpected argument %q: see --help", flag.Arg(0))
	}

	logger := zap.New(zap.UseFlagOptions(&logging))
	log.SetLogger(logger)
	klog.SetLogger(logger)
	cluster, err := config.GetConfig()
	if err != nil {
		return err
	}
	return webhook.Run(signals.SetupSignalHandler(), cluster, options)
}
