// Command hwcheck tries the node agent's own code on a real GPU, with a real
// CUDA workload and no Kubernetes. It needs root and NVIDIA's driver, but no
// CUDA toolkit. It signals only its own children, and changes no setting of the card.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"text/tabwriter"
	"time"

	"github.com/gpuslice/gpuslice/api/version"
	"github.com/gpuslice/gpuslice/nodeagent/internal/cuda"
	"github.com/gpuslice/gpuslice/nodeagent/internal/gate"
)

type options struct {
	driverRoot string
	card       int
	window     time.Duration
}

func main() {
	gate.MainIfAsked()
	cuda.MainIfAsked()
	var o options
	flag.StringVar(&o.driverRoot, "driver-root", "/", "The folder under which NVIDIA's driver is installed.")
	flag.IntVar(&o.card, "card", 0, "The index of the card to load. It should be idle, with 4 GiB free.")
	flag.DurationVar(&o.window, "window", 30*time.Second, "How long each share of compute is measured.")
	flag.Parse()
	if flag.NArg() > 0 || o.window < time.Second {
		fmt.Fprintln(os.Stderr, "hwcheck takes only flags, and --window is at least 1s; see --help")
		os.Exit(2)
	}

	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP)
	passed, err := run(ctx, o)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "hwcheck:", err)
		os.Exit(2)
	}
	if !passed {
		os.Exit(1)
	}
}

// skipped is why a check does not apply to a card.
type skipped string

func (s skipped) Error() string { return string(s) }

func run(ctx context.Context, o options) (passed bool, err error) {
	m, err := openMachine(ctx, o)
	if err != nil {
		return false, err
	}
	defer func() { err = errors.Join(err, m.close()) }()

	passed = true
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "CHECK\tRESULT\tSEEN")
	for _, check := range []struct {
		name string
		run  func(context.Context) (string, error)
	}{
		{"inventory", m.checkInventory},
		{"attribution", m.checkAttribution},
		{"kill", m.checkKill},
		{"driver limit", m.checkDriverLimit},
		{"gate's self-test", m.checkSelfTest},
		{"gate", m.checkGate},
		{"alone", m.checkAlone},
		{"throttling", m.checkThrottling},
	} {
		fmt.Fprintf(os.Stderr, "checking: %s\n", check.name)
		seen, err := check.run(ctx)
		if err := errors.Join(m.stopWorkloads(), ctx.Err()); err != nil {
			return false, err
		}
		result := "pass"
		if _, skip := errors.AsType[skipped](err); skip {
			result, seen = "skipped", err.Error()
		} else if err != nil {
			result, seen, passed = "FAIL", err.Error(), false
		}
		fmt.Fprintf(table, "%s\t%s\t%s\n", check.name, result, seen)
	}
	fmt.Printf("gpuslice %s on card %d: %s, driver %s, levels %s and %s\n\n",
		version.String(), m.card.Index, m.card.Model, m.inventory.DriverVersion, m.card.Levels.Memory, m.card.Levels.Compute)
	return passed, table.Flush()
}
