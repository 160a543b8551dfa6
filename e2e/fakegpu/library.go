package main

import (
	"bytes"
	_ "embed"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/gpuslice/gpuslice/e2e/internal/driver"
)

var (
	//go:embed library/nvml.c
	nvmlSource []byte
	//go:embed library/cuda.c
	cudaSource []byte
)

// installLibrary compiles the library unless the one in place has the right symbols.
func (d *daemon) installLibrary(config driver.Config) error {
	path := driver.LibraryPath(d.root)
	if config.NoLibrary {
		d.exports = ""
		return removeIfPresent(path)
	}
	exports := versionScript(config)
	if exports == d.exports {
		return nil
	}
	if err := compile(nvmlSource, exports, path); err != nil {
		return err
	}
	d.exports = exports
	return nil
}

// compile builds a shared library at path. exports is its version script.
func compile(source []byte, exports, path string) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	scratch, err := os.MkdirTemp(filepath.Dir(path), "build")
	if err != nil {
		return err
	}
	defer os.RemoveAll(scratch)
	if err := os.WriteFile(filepath.Join(scratch, "exports"), []byte(exports), 0o644); err != nil {
		return err
	}
	gcc := exec.Command("gcc", "-shared", "-fPIC", "-pthread", "-x", "c", "-", "-ldl", "-o", "library",
		"-Wl,-soname,"+filepath.Base(path)+",--version-script=exports,-Bsymbolic")
	gcc.Dir = scratch
	gcc.Env = append(os.Environ(), "TMPDIR="+scratch)
	gcc.Stdin = bytes.NewReader(source)
	if output, err := gcc.CombinedOutput(); err != nil {
		return fmt.Errorf("compiling %s: %w\n%s", filepath.Base(path), err, output)
	}
	// A rename leaves the old file whole for those who have it loaded.
	return os.Rename(filepath.Join(scratch, "library"), path)
}

// versionScript tells the linker which symbols to export. Exact names outrank patterns.
func versionScript(config driver.Config) string {
	hidden := slices.Clone(config.MissingSymbols)
	if config.CgroupLimits == driver.LimitsAbsent {
		hidden = append(hidden, "nvmlDeviceSetMemoryLimits_v1", "nvmlDeviceGetMemoryLimits_v1")
	}
	return fmt.Sprintf("{ global: nvml*; local: %s; };\n", strings.Join(append(hidden, "*"), "; "))
}
