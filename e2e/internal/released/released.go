// Package released gives tests the last release, from the checkout's git history.
package released

import (
	"context"
	"fmt"
	"os/exec"
	"path/filepath"

	"github.com/gpuslice/gpuslice/e2e/internal/tools"
)

// Commit is the release from which an upgrade must work.
const Commit = "f266dcbe156ce0a2023913a2fa7b68d306344ff7"

// Extract writes the release's source into dir: the given paths, or else all of it.
func Extract(ctx context.Context, dir string, paths ...string) error {
	checkout, err := tools.Checkout()
	if err != nil {
		return err
	}
	archive := filepath.Join(dir, "source.tar")
	args := append([]string{"-C", checkout, "archive", "--output", archive, Commit}, paths...)
	if _, err := tools.Output(exec.CommandContext(ctx, "git", args...)); err != nil {
		return fmt.Errorf("the release is read from git history, which `git fetch --unshallow` completes: %w", err)
	}
	_, err = tools.Output(exec.CommandContext(ctx, "tar", "-x", "-f", archive, "-C", dir))
	return err
}
