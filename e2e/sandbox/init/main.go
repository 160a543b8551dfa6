// Command init owns one sandbox: it runs the supervisor and, when that ends for
// any reason, removes all that the sandbox started and wrote.
//
// It inherits the sandbox's lock as file 3 and, with -isolate, the listener for
// the API server on the machine's loopback as file 4.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strconv"
	"syscall"

	"github.com/gpuslice/gpuslice/e2e/internal/isolate"
	"github.com/gpuslice/gpuslice/e2e/internal/supervisor"
)

const lockFile, listenerFile = 3, 4

func main() {
	dir := flag.String("dir", "", "the sandbox's folder, which is removed at the end")
	isolated := flag.Bool("isolate", false, "run the supervisor in namespaces of its own")
	attached := flag.Bool("attached", false, "end when standard input does")
	inside := flag.Bool("inside", false, "this is pid 1 of the namespaces")
	flag.Parse()
	syscall.CloseOnExec(lockFile)

	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP)
	if *attached {
		go func() {
			_, _ = io.Copy(io.Discard, os.Stdin)
			stop()
		}()
	}
	var err error
	switch {
	case *inside:
		err = serveInside(ctx, *dir)
	case *isolated:
		err = errors.Join(keep(ctx, *dir), os.RemoveAll(*dir))
	default:
		err = errors.Join(supervisor.Serve(ctx, *dir), os.RemoveAll(*dir))
	}
	if err != nil {
		log.Fatal(err)
	}
}

// keep stays outside the namespaces, from where their cgroups can be removed.
func keep(ctx context.Context, dir string) error {
	cmd := exec.Command("/proc/self/exe", "-inside", "-dir", dir)
	cmd.Stderr = os.Stderr
	cmd.ExtraFiles = []*os.File{nil, os.NewFile(listenerFile, "listener")}
	return isolate.Run(ctx, "gpuslice-"+filepath.Base(dir), cmd, func(pid int) error {
		return os.WriteFile(filepath.Join(dir, "init.pid"), []byte(strconv.Itoa(pid)), 0o644)
	})
}

func serveInside(ctx context.Context, dir string) error {
	if err := isolate.SetUpRoot(dir); err != nil {
		return err
	}
	inherited := os.NewFile(listenerFile, "listener")
	outer, err := net.FileListener(inherited)
	if err := errors.Join(err, inherited.Close()); err != nil {
		return fmt.Errorf("taking over the listener: %w", err)
	}
	// The same address on both sides lets one kubeconfig serve both.
	inner, err := net.Listen("tcp", outer.Addr().String())
	if err != nil {
		return err
	}
	go forward(outer)
	go forward(inner)
	return supervisor.Serve(ctx, dir)
}

// forward relays connections to the API server.
func forward(listener net.Listener) {
	for {
		client, err := listener.Accept()
		if err != nil {
			return
		}
		go func() {
			defer client.Close()
			server, err := net.Dial("tcp", net.JoinHostPort(isolate.APIServerIP, "443"))
			if err != nil {
				return
			}
			go func() {
				defer server.Close()
				_, _ = io.Copy(server, client)
			}()
			_, _ = io.Copy(client, server)
		}()
	}
}
