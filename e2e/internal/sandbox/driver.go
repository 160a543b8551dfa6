package sandbox

import (
	"context"
	"encoding/json"
	"os"
	"path/filepath"

	"github.com/gpuslice/gpuslice/e2e/internal/driver"
)

// DriverRoot is the folder of the node under which the simulated driver is
// installed. From outside, reach it through HostPath.
func (s *Sandbox) DriverRoot() string {
	if s.Mode == ProcessesOnly {
		return s.file("driver")
	}
	return driver.NodeRoot
}

func (s *Sandbox) startDriver(config *driver.Config) error {
	args := []string{"serve", "--root", s.DriverRoot()}
	if s.Mode == WithKubelet {
		args = append(args, "--control-device")
	}
	if config != nil {
		encoded, err := json.Marshal(config)
		if err != nil {
			return err
		}
		if err := os.WriteFile(s.file("driver.json"), encoded, 0o600); err != nil {
			return err
		}
		args = append(args, "--config", s.file("driver.json"))
	}
	return s.StartProcess("fakegpu", "fakegpu", args...)
}

func (s *Sandbox) awaitDriver(ctx context.Context) error {
	return s.awaitProcess(ctx, "fakegpu", func(context.Context) error {
		_, err := os.Stat(s.HostPath(filepath.Join(s.DriverRoot(), "ready")))
		return err
	})
}
