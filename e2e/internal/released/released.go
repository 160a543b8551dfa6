// Package released gives tests the last release, from the checkout's git history.
package released

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/gpuslice/gpuslice/e2e/internal/tools"
)

// Commit is the release from which an upgrade must work.
const Commit = "f266dcbe156ce0a2023913a2fa7b68d306344ff7"

// Extract writes the release's source into dir: the given paths, or else all of it.
// In a checkout that lacks the commit it leaves the test out, or fails it if CI is set.
func Extract(t *testing.T, dir string, paths ...string) {
	t.Helper()
	checkout, err := tools.Checkout()
	if err != nil {
		t.Fatal(err)
	}
	archive := filepath.Join(dir, "source.tar")
	args := append([]string{"-C", checkout, "archive", "--output", archive, Commit}, paths...)
	if _, err := tools.Output(exec.CommandContext(t.Context(), "git", args...)); err != nil {
		stop := t.Skipf
		if os.Getenv("CI") != "" {
			stop = t.Fatalf
		}
		stop("left out: the last release is read from git history, which `git fetch --unshallow` completes: %v", err)
	}
	if _, err := tools.Output(exec.CommandContext(t.Context(), "tar", "-x", "-f", archive, "-C", dir)); err != nil {
		t.Fatal(err)
	}
}
