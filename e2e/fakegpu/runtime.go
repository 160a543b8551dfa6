package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	oci "github.com/opencontainers/runtime-spec/specs-go"
	cdi "tags.cncf.io/container-device-interface/specs-go"
)

const runtimeCDIDir = "/var/run/cdi"

// wrapRunc stands in for NVIDIA's container runtime: it gives a container that
// is being created the cards that its environment names, then becomes runc.
func wrapRunc(args []string) error {
	if slices.Contains(args, "create") {
		if err := addVisibleCards(bundleDir(args), runtimeCDIDir); err != nil {
			return err
		}
	}
	runc, err := exec.LookPath("runc")
	if err != nil {
		return err
	}
	return syscall.Exec(runc, append([]string{runc}, args...), os.Environ())
}

func bundleDir(args []string) string {
	for i, arg := range args {
		if dir, ok := strings.CutPrefix(arg, "--bundle="); ok {
			return dir
		}
		if (arg == "--bundle" || arg == "-b") && i+1 < len(args) {
			return args[i+1]
		}
	}
	return "."
}

func addVisibleCards(bundle, cdiDir string) error {
	path := filepath.Join(bundle, "config.json")
	container, err := readJSON[oci.Spec](path)
	if err != nil || container.Process == nil {
		return err
	}
	names := visibleNames(container.Process.Env)
	if len(names) == 0 {
		return nil
	}
	spec, err := readJSON[cdi.Spec](filepath.Join(cdiDir, cdiSpecName))
	if err != nil {
		return err
	}
	mounts := spec.ContainerEdits.Mounts
	for _, name := range names {
		i := slices.IndexFunc(spec.Devices, func(device cdi.Device) bool { return device.Name == name })
		if i < 0 {
			return fmt.Errorf("%s: unknown device %q", visibleDevices, name)
		}
		mounts = append(mounts, spec.Devices[i].ContainerEdits.Mounts...)
	}
	for _, mount := range mounts {
		container.Mounts = append(container.Mounts, oci.Mount{Source: mount.HostPath, Destination: mount.ContainerPath, Options: mount.Options})
	}
	return replaceJSON(path, container)
}

// visibleNames reads the devices out of an environment, in which the last setting wins.
func visibleNames(env []string) []string {
	for _, setting := range slices.Backward(env) {
		if value, ok := strings.CutPrefix(setting, visibleDevices+"="); ok {
			if value == "" || value == "void" || value == "none" {
				return nil
			}
			return strings.Split(value, ",")
		}
	}
	return nil
}
