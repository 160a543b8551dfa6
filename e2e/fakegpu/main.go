// Command fakegpu is a simulated NVIDIA driver: a daemon that models cards,
// their memory and their time slices, and a libnvidia-ml.so.1 that asks it. With
// --control-device it also answers the kernel driver's ioctls, and has a libcuda.so.1 that makes them.
//
//	fakegpu serve --root DIR [--config FILE] [--control-device]
//
// Under the name fakegpu-runc it wraps runc, and connects containers to the cards that they were given.
package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"

	"github.com/gpuslice/gpuslice/e2e/internal/driver"
)

func main() {
	if err := run(os.Args); err != nil {
		fmt.Fprintln(os.Stderr, "fakegpu:", err)
		os.Exit(1)
	}
}

func run(args []string) error {
	switch {
	case filepath.Base(args[0]) == "fakegpu-runc":
		return wrapRunc(args[1:])
	case len(args) > 1 && args[1] == "serve":
		return runServe(args[2:])
	}
	return errors.New("usage: fakegpu serve --root DIR [--config FILE] [--control-device]")
}

func runServe(args []string) error {
	flags := flag.NewFlagSet("fakegpu serve", flag.ExitOnError)
	root := flags.String("root", "", "directory for the library and the sockets")
	configFile := flags.String("config", "", "JSON file with the cards (default: two T4s)")
	controlDevice := flags.Bool("control-device", false, "mount dev/nvidiactl under the root, and make the cards' device nodes; needs root and FUSE")
	if err := flags.Parse(args); err != nil {
		return err
	}
	if *root == "" {
		return errors.New("--root is required")
	}
	config, err := readConfig(*configFile)
	if err != nil {
		return err
	}
	absoluteRoot, err := filepath.Abs(*root)
	if err != nil {
		return err
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, syscall.SIGINT)
	defer stop()
	return serve(ctx, absoluteRoot, config, *controlDevice)
}

func readConfig(path string) (driver.Config, error) {
	if path == "" {
		return driver.Default(), nil
	}
	data, err := os.ReadFile(path)
	if err != nil {
		return driver.Config{}, err
	}
	var config driver.Config
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(&config); err != nil {
		return driver.Config{}, fmt.Errorf("%s: %w", path, err)
	}
	return config, nil
}
