// Package program starts each of the three servers in the same way.
package program

import (
	"context"
	"flag"
	"fmt"
	"os"

	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"
	"sigs.k8s.io/controller-runtime/pkg/client/config"
	"sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/log/zap"
	"sigs.k8s.io/controller-runtime/pkg/manager/signals"

	"github.com/gpuslice/gpuslice/api/version"
)

// Main parses the flags, sets up logging, finds the cluster and calls run, whose context ends
// with SIGTERM. validate comes first, so that a wrong flag is reported before a missing cluster is.
func Main(name string, validate func() error, run func(context.Context, *rest.Config) error) {
	exitOn := func(err error) {
		if err != nil {
			fmt.Fprintf(os.Stderr, "%s: %v\n", name, err)
			os.Exit(1)
		}
	}
	var logging zap.Options
	logging.BindFlags(flag.CommandLine)
	showVersion := flag.Bool("version", false, "Print the version and exit.")
	if flag.Parse(); *showVersion {
		fmt.Println(version.String())
		return
	}
	if flag.NArg() > 0 {
		exitOn(fmt.Errorf("unexpected argument %q: there are only flags, which --help lists", flag.Arg(0)))
	}
	exitOn(validate())

	logger := zap.New(zap.UseFlagOptions(&logging))
	log.SetLogger(logger)
	klog.SetLogger(logger)
	cluster, err := config.GetConfig()
	exitOn(err)
	logger.Info("Starting", "version", version.String())
	exitOn(run(signals.SetupSignalHandler(), cluster))
}
