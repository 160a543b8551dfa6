// Command gpuslice-agent runs on each GPU node, hands containers their cards and holds them to their shares.
package main

import (
	"context"
	"flag"

	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/gpuslice/gpuslice/cmd/internal/program"
	"github.com/gpuslice/gpuslice/nodeagent"
)

func main() {
	var options nodeagent.Options
	options.BindFlags(flag.CommandLine)
	cleanUp := flag.Bool("clean-up", false, "Remove every GPUNode and every node's gpuslice resources, and exit. For after an uninstall.")
	validate := func() error {
		if *cleanUp {
			return nil
		}
		return options.Validate()
	}
	program.Main("gpuslice-agent", validate, func(ctx context.Context, cluster *rest.Config) error {
		if *cleanUp {
			return nodeagent.CleanUp(ctx, cluster, log.Log)
		}
		return nodeagent.Run(ctx, cluster, options, log.Log)
	})
}
