package tools

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"regexp"
)

var stagingModule = regexp.MustCompile(`(?m)^\s*(\S+) => \./staging/`)

// fromModule builds the programs in a module of their own, since `go install`
// refuses modules that have replace directives.
func (t Tool) fromModule(ctx context.Context, work, bin string) error {
	goCommand := func(args ...string) (string, error) {
		cmd := exec.CommandContext(ctx, "go", args...)
		cmd.Dir = work
		cmd.Env = append(os.Environ(), "GOWORK=off")
		return Output(cmd)
	}
	if err := os.Mkdir(work, 0o755); err != nil {
		return err
	}
	if _, err := goCommand("mod", "init", "tool"); err != nil {
		return err
	}
	pinned := t.Module + "@v" + t.Version
	edits := []string{"mod", "edit", "-require", pinned}
	if t.Staging != "" {
		listing, err := goCommand("mod", "download", "-json", pinned)
		if err != nil {
			return err
		}
		var download struct{ GoMod string }
		if err := json.Unmarshal([]byte(listing), &download); err != nil {
			return fmt.Errorf("reading go mod download's answer: %w", err)
		}
		goMod, err := os.ReadFile(download.GoMod)
		if err != nil {
			return err
		}
		for _, match := range stagingModule.FindAllStringSubmatch(string(goMod), -1) {
			edits = append(edits, "-replace", match[1]+"="+match[1]+"@"+t.Staging)
		}
	}
	if _, err := goCommand(edits...); err != nil {
		return err
	}
	for name, pkg := range t.Programs {
		_, err := goCommand("build", "-mod=mod", "-buildvcs=false", "-tags", t.Tags, "-ldflags", "-s -w "+t.LinkFlags,
			"-o", filepath.Join(bin, name), path.Join(t.Module, pkg))
		if err != nil {
			return err
		}
	}
	return nil
}

// Source returns the read-only folder of the tool's module, which holds such files as its CRDs.
func (t Tool) Source(ctx context.Context) (string, error) {
	cmd := exec.CommandContext(ctx, "go", "mod", "download", "-json", t.Module+"@v"+t.Version)
	// Outside any module, so that no go.sum is written.
	cmd.Dir = os.TempDir()
	listing, err := Output(cmd)
	if err != nil {
		return "", err
	}
	var download struct{ Dir string }
	err = json.Unmarshal([]byte(listing), &download)
	return download.Dir, err
}
