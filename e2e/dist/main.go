// Command dist writes a release into a folder, or sends its images to a registry.
package main

import (
	"context"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"strings"

	"github.com/gpuslice/gpuslice/e2e/internal/release"
)

func main() {
	dir := flag.String("dir", "dist", "the release's folder")
	version := flag.String("version", "", "the release's version, as in v1.2.3 (default: the chart's appVersion)")
	platforms := flag.String("platforms", "linux/amd64 linux/arm64 darwin/amd64 darwin/arm64", "the platforms of the kubectl plugin")
	registry := flag.String("push", "", "send the folder's images to this registry, and build nothing")
	flag.Parse()

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	var err error
	if *registry != "" {
		err = release.Push(ctx, *dir, *registry)
	} else {
		err = release.Write(ctx, *dir, *version, strings.Fields(*platforms))
	}
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "dist:", err)
		os.Exit(1)
	}
}
