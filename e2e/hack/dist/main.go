// Command dist builds what users install (the images, the packaged chart, plain
// manifests, the kubectl plugin and their checksums), or sends the images to a registry.
package main

import (
	"context"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"strings"
)

func main() {
	dir := flag.String("dir", "dist", "the release's folder")
	version := flag.String("version", "", "the release's version, as in v1.2.3 (default: the chart's appVersion)")
	platforms := flag.String("platforms", runtime.GOOS+"/"+runtime.GOARCH, "the platforms of the kubectl plugin, split by spaces")
	registry := flag.String("push", "", "send the folder's images to this registry, and build nothing")
	flag.Parse()

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	var err error
	if *registry != "" {
		err = pushImages(ctx, *dir, *registry)
	} else {
		err = writeRelease(ctx, *dir, *version, strings.Fields(*platforms))
	}
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "dist:", err)
		os.Exit(1)
	}
}
