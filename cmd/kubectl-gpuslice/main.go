// Command kubectl-gpuslice is the kubectl plugin of gpuslice.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"

	"github.com/spf13/cobra"
	"k8s.io/cli-runtime/pkg/genericiooptions"

	"github.com/gpuslice/gpuslice/api/version"
)

// exitError ends the program with a code. A nil err prints nothing, for
// commands whose output has already said what is wrong.
type exitError struct {
	code int
	err  error
}

func (e exitError) Error() string {
	if e.err == nil {
		return ""
	}
	return e.err.Error()
}

func (e exitError) Unwrap() error { return e.err }

var offlineCommands []func(genericiooptions.IOStreams) *cobra.Command

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	// Restoring the default makes a second Ctrl-C end a command that ignores its context.
	context.AfterFunc(ctx, stop)
	os.Exit(run(ctx, os.Args[1:], genericiooptions.IOStreams{In: os.Stdin, Out: os.Stdout, ErrOut: os.Stderr}))
}

// run returns the exit code: 1 for a refusal or a fault, 2 for anything that kept the command from its work.
func run(ctx context.Context, args []string, streams genericiooptions.IOStreams) int {
	root := &cobra.Command{
		Use:           "kubectl-gpuslice",
		Short:         "See what gpuslice does with GPUs, and why",
		Version:       version.String(),
		Annotations:   map[string]string{cobra.CommandDisplayNameAnnotation: "kubectl gpuslice"},
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	root.AddCommand(newTopCommand(), newWhyCommand(), newDoctorCommand())
	for _, newCommand := range offlineCommands {
		root.AddCommand(newCommand(streams))
	}
	root.SetArgs(args)
	root.SetIn(streams.In)
	root.SetOut(streams.Out)
	root.SetErr(streams.ErrOut)

	err := root.ExecuteContext(ctx)
	if err == nil {
		return 0
	}
	if err.Error() != "" {
		fmt.Fprintln(streams.ErrOut, "error:", err)
	}
	if exit, ok := errors.AsType[exitError](err); ok {
		return exit.code
	}
	return 2
}
