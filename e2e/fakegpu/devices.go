package main

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/gpuslice/gpuslice/e2e/internal/driver"
)

// The cards' device nodes have the numbers of /dev/null, so that none opens a real card of this machine.
const nodeMajor, nodeMinor = 1, 3

// installForToolkit adds what NVIDIA's container toolkit looks for under a driver's
// root: a device node for each card, and libraries whose names end in the driver's version.
func installForToolkit(root string, config driver.Config) error {
	var errs []error
	for minor, card := range config.Cards {
		node := fmt.Sprint("/dev/nvidia", minor)
		if err := unix.Mknod(root+node, unix.S_IFCHR, int(unix.Mkdev(nodeMajor, nodeMinor))); !errors.Is(err, fs.ErrExist) {
			errs = append(errs, os.NewSyscallError("mknod", err), os.Chmod(root+node, 0o666))
		}
		errs = append(errs, os.WriteFile(uuidFile(root, node), []byte(card.UUID), 0o644))
	}
	old, _ := filepath.Glob(filepath.Join(filepath.Dir(driver.LibraryPath(root)), "lib*.so.*.*"))
	current := map[string]bool{}
	for _, library := range []string{driver.LibraryPath(root), driver.CUDAPath(root)} {
		versioned := strings.TrimSuffix(library, "1") + config.Version
		current[versioned] = true
		if err := os.Link(library, versioned); !errors.Is(err, fs.ErrExist) && !errors.Is(err, fs.ErrNotExist) {
			errs = append(errs, err)
		}
	}
	for _, library := range old {
		if !current[library] {
			errs = append(errs, os.Remove(library))
		}
	}
	return errors.Join(errs...)
}

// uuidFile holds the UUID of the card behind a device node, such as /dev/nvidia0.
func uuidFile(root, node string) string { return filepath.Join(root, filepath.Base(node)+".uuid") }
