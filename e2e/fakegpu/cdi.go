package main

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strconv"

	cdi "tags.cncf.io/container-device-interface/specs-go"

	"github.com/gpuslice/gpuslice/e2e/internal/driver"
)

const (
	cdiSpecName    = "nvidia.json"
	allDevices     = "all"
	visibleDevices = "NVIDIA_VISIBLE_DEVICES"
)

// writeCDISpec publishes the devices that NVIDIA's toolkit would: each card by
// index and by UUID, and "all".
func writeCDISpec(dir, root string, config driver.Config, hasControlDevice bool) error {
	path := filepath.Join(dir, cdiSpecName)
	if config.NoCDI || len(config.Cards) == 0 {
		return removeIfPresent(path)
	}
	spec := cdi.Spec{
		Version:        "0.5.0",
		Kind:           "nvidia.com/gpu",
		ContainerEdits: cdi.ContainerEdits{Env: []string{visibleDevices + "=void"}},
	}
	if hasControlDevice {
		spec.ContainerEdits.Mounts = []*cdi.Mount{{
			HostPath: driver.ControlDevice(root), ContainerPath: driver.ControlDevice(driver.ContainerRoot), Options: []string{"nosuid", "nodev", "bind"},
		}}
	}
	all := cdi.Device{Name: allDevices}
	for i, card := range config.Cards {
		// The socket's directory is mounted, so that it outlasts a restart of the daemon.
		edits := cdi.ContainerEdits{Mounts: []*cdi.Mount{{
			HostPath:      filepath.Dir(driver.CardSocket(root, card.UUID)),
			ContainerPath: filepath.Dir(driver.CardSocket(driver.ContainerRoot, card.UUID)),
			Options:       []string{"ro", "nosuid", "nodev", "bind"},
		}}}
		spec.Devices = append(spec.Devices,
			cdi.Device{Name: strconv.Itoa(i), ContainerEdits: edits},
			cdi.Device{Name: card.UUID, ContainerEdits: edits})
		all.ContainerEdits.Mounts = append(all.ContainerEdits.Mounts, edits.Mounts...)
	}
	spec.Devices = append(spec.Devices, all)
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	return replaceJSON(path, spec)
}

// replaceJSON writes value so that no reader sees half of it.
func replaceJSON[T any](path string, value T) error {
	data, err := json.Marshal(value)
	if err != nil {
		return err
	}
	if err := os.WriteFile(path+".new", data, 0o644); err != nil {
		return err
	}
	return os.Rename(path+".new", path)
}

func readJSON[T any](path string) (T, error) {
	var value T
	data, err := os.ReadFile(path)
	if err != nil {
		return value, err
	}
	err = json.Unmarshal(data, &value)
	return value, err
}
