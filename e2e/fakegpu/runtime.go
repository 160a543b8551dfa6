package main

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"

	oci "github.com/opencontainers/runtime-spec/specs-go"

	"github.com/gpuslice/gpuslice/e2e/internal/driver"
)

var cardNode = regexp.MustCompile(`^/dev/nvidia[0-9]+$`)

// wrapRunc stands between a container runtime and runc, in the kernel driver's place. It
// makes the device nodes of a container that is being created lead to the simulated cards.
// Which nodes a container gets is left to NVIDIA's toolkit.
func wrapRunc(args []string) error {
	if slices.Contains(args, "create") {
		if err := connectCards(filepath.Join(bundleDir(args), "config.json"), driver.NodeRoot); err != nil {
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

// connectCards adds to a container's configuration a socket for each card's node, and the control device.
func connectCards(file, root string) error {
	text, err := os.ReadFile(file)
	if err != nil {
		return err
	}
	var container oci.Spec
	if err := json.Unmarshal(text, &container); err != nil || container.Linux == nil {
		return err
	}
	var mounts []oci.Mount
	for _, device := range container.Linux.Devices {
		if !cardNode.MatchString(device.Path) || device.Major != nodeMajor {
			continue
		}
		uuid, err := os.ReadFile(uuidFile(root, device.Path))
		if err != nil {
			return err
		}
		// The socket's folder is mounted, so that it outlasts a restart of the daemon.
		mounts = append(mounts, oci.Mount{
			Source:      filepath.Dir(driver.CardSocket(root, string(uuid))),
			Destination: filepath.Dir(driver.CardSocket(driver.ContainerRoot, string(uuid))),
			Options:     []string{"ro", "nosuid", "nodev", "bind"},
		})
	}
	if len(mounts) == 0 {
		return nil
	}
	// The toolkit passes it over, as it is no character device.
	control := oci.Mount{Source: driver.ControlDevice(root), Destination: driver.ControlDevice(driver.ContainerRoot), Options: []string{"nosuid", "nodev", "bind"}}
	container.Mounts = append(container.Mounts, append(mounts, control)...)
	if text, err = json.Marshal(container); err != nil {
		return err
	}
	return os.WriteFile(file, text, 0o644)
}
