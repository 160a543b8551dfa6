// Command tools runs a pinned tool, installing it first if need be:
//
//	go run ./e2e/hack/tools golangci-lint run
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"

	"github.com/gpuslice/gpuslice/e2e/internal/tools"
)

func main() {
	fmt.Fprintln(os.Stderr, "tools:", run(os.Args[1:]))
	os.Exit(1)
}

// run returns only if the tool could not be started.
func run(args []string) error {
	if len(args) == 0 {
		return errors.New("usage: tools PROGRAM [ARGUMENT...]")
	}
	for _, tool := range []tools.Tool{tools.ControllerGen, tools.GolangciLint, tools.Helm, tools.Kubernetes()} {
		if _, has := tool.Programs[args[0]]; !has {
			continue
		}
		bin, err := tool.Install(context.Background())
		if err != nil {
			return err
		}
		return syscall.Exec(filepath.Join(bin, args[0]), args, os.Environ())
	}
	return fmt.Errorf("%s is not a pinned tool", args[0])
}
