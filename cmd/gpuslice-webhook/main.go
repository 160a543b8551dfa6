// Command gpuslice-webhook is the admission webhook of gpuslice.
package main

import (
	"context"
	"flag"

	"k8s.io/client-go/rest"

	"github.com/gpuslice/gpuslice/cmd/internal/program"
	"github.com/gpuslice/gpuslice/webhook"
)

func main() {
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
	program.Main("gpuslice-webhook", func() error { return nil }, func(ctx context.Context, cluster *rest.Config) error {
		return webhook.Run(ctx, cluster, options)
	})
}
