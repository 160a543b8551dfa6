package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"strings"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"

	"github.com/gpuslice/gpuslice/e2e/internal/progress"
)

// pushImages sends a release's images to a registry, such as registry.example.com/gpu,
// with the credentials that docker or podman has stored.
func pushImages(ctx context.Context, dir, registry string) error {
	tars, err := filepath.Glob(filepath.Join(dir, "*.tar"))
	if err != nil || len(tars) == 0 {
		return fmt.Errorf("%s holds no images: write them with `make dist`", dir)
	}
	for _, tar := range tars {
		if err := pushImage(ctx, tar, strings.TrimSuffix(registry, "/")); err != nil {
			return err
		}
	}
	return nil
}

func pushImage(ctx context.Context, tar, registry string) error {
	open := func() (io.ReadCloser, error) { return os.Open(tar) }
	manifest, err := tarball.LoadManifest(open)
	if err != nil {
		return fmt.Errorf("reading %s: %w", tar, err)
	}
	if len(manifest) != 1 || len(manifest[0].RepoTags) != 1 {
		return fmt.Errorf("%s does not hold exactly one named image: write it with `make dist`", tar)
	}
	// Strictly, so that a mistyped registry never means Docker Hub.
	tag, err := name.NewTag(registry+"/"+path.Base(manifest[0].RepoTags[0]), name.StrictValidation)
	if err != nil {
		return fmt.Errorf("the registry must be like registry.example.com/gpu: %w", err)
	}
	img, err := tarball.Image(open, nil)
	if err != nil {
		return err
	}
	digest, err := img.Digest()
	if err != nil {
		return err
	}
	return progress.Step(fmt.Sprintf("pushing %s@%s", tag, digest), func() error {
		return remote.Write(tag, img, remote.WithContext(ctx), remote.WithAuthFromKeychain(authn.DefaultKeychain))
	})
}
