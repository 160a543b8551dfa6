// Command gpuslice-agent runs on each GPU node, hands containers their cards and holds them to their shares.
package main

import (
	"context"
	"errors"
	"flag"
	"strings"

	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/gpuslice/gpuslice/cmd/internal/program"
	"github.com/gpuslice/gpuslice/nodeagent"
)

func main() {
	nodeagent.RunHelperIfAsked()
	var options nodeagent.Options
	options.BindFlags(flag.CommandLine)
	cleanUp := flag.Bool("clean-up", false, "Remove every GPUNode and every node's gpuslice resources, and exit. For after an uninstall.")
	var namespace, release string
	flag.Func("release", "With --clean-up: the `NAMESPACE/NAME` of the uninstalled chart. Its Leases go too, and nothing goes while an agent's DaemonSet exists.", func(value string) error {
		if namespace, release, _ = strings.Cut(value, "/"); namespace == "" || release == "" {
			return errors.New("want NAMESPACE/NAME, such as gpuslice-system/gpuslice")
		}
		return nil
	})
	validate := func() error {
		if *cleanUp {
			return nil
		}
		return options.Validate()
	}
	program.Main("gpuslice-agent", validate, func(ctx context.Context, cluster *rest.Config) error {
		switch {
		case *cleanUp && release != "":
			return nodeagent.CleanUpRelease(ctx, cluster, namespace, release, log.Log)
		case *cleanUp:
			return nodeagent.CleanUp(ctx, cluster, log.Log)
		}
		return nodeagent.Run(ctx, cluster, options, log.Log)
	})
}
