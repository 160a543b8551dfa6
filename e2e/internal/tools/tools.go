// Package tools finds or installs the pinned programs that building and testing
// need. They stay out of the main module, in a cache outside the checkout.
package tools

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/gpuslice/gpuslice/e2e/internal/progress"
)

// Tool is a set of programs that are released together.
type Tool struct {
	Name, Version string
	// Programs maps each program's name to its package within Module.
	Programs map[string]string
	// VersionArgs make the programs print their version. Without them PATH is not searched.
	VersionArgs []string
	// Conda lists the conda-forge packages that hold the programs, if any do.
	Conda []string

	Module, Tags, LinkFlags string
	// Staging is the version of the modules that Module's go.mod replaces with its own folders.
	Staging string
	// BuildTime is roughly what building Module costs.
	BuildTime string
}

// Install returns the folder that holds the tool's programs. It takes them from
// PATH if that has the pinned version, else from conda-forge if micromamba
// exists, else builds them.
func (t Tool) Install(ctx context.Context) (string, error) {
	dir, err := Cached(t.Name+"-"+t.Version, func(dir string) error { return t.fetch(ctx, dir) })
	return filepath.Join(dir, "bin"), err
}

// Cached returns the named folder of the cache, after calling fill on it unless
// an earlier call has succeeded. Concurrent callers wait for one another.
func Cached(name string, fill func(dir string) error) (string, error) {
	cache, err := os.UserCacheDir()
	if err != nil {
		return "", err
	}
	dir := filepath.Join(cache, "gpuslice", name)
	unlock, err := Lock(dir + ".lock")
	if err != nil {
		return "", err
	}
	defer unlock()

	complete := filepath.Join(dir, ".complete")
	if _, err := os.Stat(complete); err == nil {
		return dir, nil
	}
	if err := errors.Join(os.RemoveAll(dir), os.MkdirAll(dir, 0o755)); err != nil {
		return "", err
	}
	if err := fill(dir); err != nil {
		return "", err
	}
	return dir, os.WriteFile(complete, nil, 0o644)
}

func (t Tool) fetch(ctx context.Context, dir string) error {
	bin := filepath.Join(dir, "bin")
	if err := os.Mkdir(bin, 0o755); err != nil {
		return err
	}
	if found, ok := t.onPath(ctx); ok {
		return t.link(found, bin)
	}
	if _, err := exec.LookPath("micromamba"); err == nil && len(t.Conda) > 0 {
		prefix := filepath.Join(dir, "conda")
		err := progress.Step(fmt.Sprintf("installing %s %s from conda-forge", t.Name, t.Version), func() error {
			return t.fromConda(ctx, prefix)
		})
		if err == nil {
			return t.link(filepath.Join(prefix, "bin"), bin)
		}
		fmt.Fprintln(os.Stderr, err)
	}
	return progress.Step(fmt.Sprintf("building %s %s (once, about %s)", t.Name, t.Version, t.BuildTime), func() error {
		return t.fromModule(ctx, filepath.Join(dir, "module"), bin)
	})
}

// onPath returns a folder of PATH that has all the programs, the first in the pinned version.
func (t Tool) onPath(ctx context.Context) (string, bool) {
	names := slices.Sorted(maps.Keys(t.Programs))
	first, err := exec.LookPath(names[0])
	if err != nil || t.VersionArgs == nil {
		return "", false
	}
	dir := filepath.Dir(first)
	for _, name := range names {
		if _, err := exec.LookPath(filepath.Join(dir, name)); err != nil {
			return "", false
		}
	}
	version, err := Output(exec.CommandContext(ctx, first, t.VersionArgs...))
	return dir, err == nil && strings.Contains(version, t.Version)
}

func (t Tool) fromConda(ctx context.Context, prefix string) error {
	args := []string{"create", "--yes", "--quiet", "--prefix", prefix, "--override-channels", "--channel", "conda-forge"}
	for _, name := range t.Conda {
		args = append(args, name+"="+t.Version)
	}
	_, err := Output(exec.CommandContext(ctx, "micromamba", args...))
	return err
}

func (t Tool) link(from, to string) error {
	for name := range t.Programs {
		target, err := filepath.EvalSymlinks(filepath.Join(from, name))
		if err != nil {
			return err
		}
		if err := os.Symlink(target, filepath.Join(to, name)); err != nil {
			return err
		}
	}
	return nil
}
