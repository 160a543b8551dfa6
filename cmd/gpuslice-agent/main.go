// Command gpuslice-agent runs on each GPU node, hands containers their cards and holds them to their shares.
package main

import (
	"flag"
	"fmt"
	"os"

	"github.com/go-logr/logr"
	"k8s.io/klog/v2"
	"sigs.k8s.io/controller-runtime/pkg/client/config"
	ctrllog "sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/log/zap"
	"sigs.k8s.io/controller-runtime/pkg/manager/signals"

	"github.com/gpuslice/gpuslice/api/version"
	"github.com/gpuslice/gpuslice/nodeagent"
)

func main() {
	var options nodeagent.Options
	var logging zap.Options
	options.BindFlags(flag.CommandLine)
	logging.BindFlags(flag.CommandLine)
	showVersion := flag.Bool("version", false, "Print the version and exit.")
	cleanUp := flag.Bool("clean-up", false, "Remove every GPUNode and every node's gpuslice resources, and exit. For after an uninstall.")
	flag.Parse()
	if *showVersion {
		fmt.Println(version.String())
		return
	}

	log := zap.New(zap.UseFlagOptions(&logging))
	ctrllog.SetLogger(log)
	klog.SetLogger(log)
	if err := run(options, *cleanUp, log); err != nil {
		fmt.Fprintln(os.Stderr, "gpuslice-agent:", err)
		os.Exit(1)
	}
}

func run(options nodeagent.Options, cleanUp bool, log logr.Logger) error {
	if flag.NArg() > 0 {
		return fmt.Errorf("unexpected argument %q; see --help", flag.Arg(0))
	}
	// A wrong flag is reported before a missing cluster is.
	if err := options.Validate(); err != nil && !cleanUp {
		return err
	}
	cluster, err := config.GetConfig()
	if err != nil {
		return err
	}
	if cleanUp {
		return nodeagent.CleanUp(signals.SetupSignalHandler(), cluster, log)
	}
	return nodeagent.Run(signals.SetupSignalHandler(), cluster, options, log)
}
