package main

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	utilversion "k8s.io/apimachinery/pkg/util/version"
	"sigs.k8s.io/yaml"

	"github.com/gpuslice/gpuslice/e2e/internal/image"
	"github.com/gpuslice/gpuslice/e2e/internal/progress"
	"github.com/gpuslice/gpuslice/e2e/internal/tools"
)

const (
	checksumFile = "SHA256SUMS"
	// namespace opens the plain manifests. The agent is privileged.
	namespace = `apiVersion: v1
kind: Namespace
metadata:
  name: gpuslice-system
  labels:
    pod-security.kubernetes.io/enforce: privileged
`
)

type builder struct{ checkout, dir, version string }

// writeRelease builds a release into dir, which must be empty or absent. An empty
// version means the chart's. Platforms, such as darwin/arm64, are the plugin's.
func writeRelease(ctx context.Context, dir, version string, platforms []string) (err error) {
	var b builder
	if b.checkout, err = tools.Checkout(); err != nil {
		return err
	}
	if b.dir, err = filepath.Abs(dir); err != nil {
		return err
	}
	for _, platform := range platforms {
		if strings.Count(platform, "/") != 1 {
			return fmt.Errorf("the platform is %q: write it like linux/amd64", platform)
		}
	}
	if b.version, err = b.resolve(version); err != nil {
		return err
	}
	if entries, _ := os.ReadDir(b.dir); len(entries) > 0 {
		return fmt.Errorf("%s is not empty: remove it first", dir)
	}
	if err := os.MkdirAll(b.dir, 0o755); err != nil {
		return err
	}
	if err := progress.Step("building the images", func() error { return b.images(ctx) }); err != nil {
		return err
	}
	if err := progress.Step("packaging the chart", func() error { return b.chart(ctx) }); err != nil {
		return err
	}
	for _, platform := range platforms {
		out := filepath.Join(b.dir, "kubectl-gpuslice_"+b.version+"_"+strings.ReplaceAll(platform, "/", "_"))
		err := progress.Step("building the kubectl plugin for "+platform, func() error { return b.compile(ctx, platform, out, "kubectl-gpuslice") })
		if err != nil {
			return err
		}
	}
	return b.checksums()
}

func (b builder) chartDir() string { return filepath.Join(b.checkout, "charts", "gpuslice") }

func (b builder) resolve(version string) (string, error) {
	text, err := os.ReadFile(filepath.Join(b.chartDir(), "Chart.yaml"))
	if err != nil {
		return "", err
	}
	var chart struct{ AppVersion string }
	if err := yaml.Unmarshal(text, &chart); err != nil {
		return "", err
	}
	parsed, err := utilversion.ParseSemantic(cmp.Or(version, chart.AppVersion))
	if err != nil {
		return "", fmt.Errorf("the version must be like v1.2.3: %w", err)
	}
	return "v" + parsed.String(), nil
}

// compile builds programs with Go's own resolver and user lookup, so all but the agent and its gate are static.
func (b builder) compile(ctx context.Context, platform, out string, programs ...string) error {
	goos, goarch, _ := strings.Cut(platform, "/")
	cmd := exec.CommandContext(ctx, "go", "build", "-trimpath", "-tags=netgo,osusergo", "-o", out,
		"-ldflags=-s -w -X github.com/gpuslice/gpuslice/api/version.release="+b.version)
	for _, program := range programs {
		cmd.Args = append(cmd.Args, image.Packages(program)...)
	}
	cmd.Dir, cmd.Env = b.checkout, append(os.Environ(), "GOOS="+goos, "GOARCH="+goarch)
	if !slices.Contains(programs, "gpuslice-agent") {
		// kubectl's libraries import package plugin, which with cgo ties a program to this machine's libc.
		cmd.Env = append(cmd.Env, "CGO_ENABLED=0")
	}
	_, err := tools.Output(cmd)
	return err
}

func (b builder) images(ctx context.Context) error {
	bin := filepath.Join(b.checkout, "bin", "release.d")
	if err := b.compile(ctx, "linux/"+runtime.GOARCH, bin+"/", image.Shipped...); err != nil {
		return err
	}
	for _, program := range image.Shipped {
		img := image.ForProgram(bin, program, b.version)
		img.Compress = true
		if err := img.Write(filepath.Join(b.dir, fmt.Sprintf("%s_%s_linux_%s.tar", program, b.version, runtime.GOARCH))); err != nil {
			return err
		}
	}
	return nil
}

func (b builder) chart(ctx context.Context) error {
	bin, err := tools.Helm.Install(ctx)
	if err != nil {
		return err
	}
	helm := func(args ...string) (string, error) {
		return tools.Output(exec.CommandContext(ctx, filepath.Join(bin, "helm"), args...))
	}
	number := strings.TrimPrefix(b.version, "v")
	if _, err := helm("package", b.chartDir(), "--version", number, "--app-version", b.version, "--destination", b.dir); err != nil {
		return err
	}
	manifests, err := helm("template", "gpuslice", filepath.Join(b.dir, "gpuslice-"+number+".tgz"),
		"--namespace=gpuslice-system", "--include-crds", "--no-hooks", "--kube-version", tools.KubernetesVersion())
	return errors.Join(err, os.WriteFile(filepath.Join(b.dir, "gpuslice.yaml"), []byte(namespace+manifests), 0o644))
}

func (b builder) checksums() error {
	files, err := os.ReadDir(b.dir)
	if err != nil {
		return err
	}
	var sums []byte
	for _, file := range files {
		content, err := os.ReadFile(filepath.Join(b.dir, file.Name()))
		if err != nil {
			return err
		}
		sums = fmt.Appendf(sums, "%x  %s\n", sha256.Sum256(content), file.Name())
	}
	return os.WriteFile(filepath.Join(b.dir, checksumFile), sums, 0o644)
}
