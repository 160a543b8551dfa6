package main

import (
	"io"
	"log"
	"net/http/httptest"
	"path/filepath"
	"slices"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	"github.com/google/go-containerregistry/pkg/v1/remote"

	"github.com/gpuslice/gpuslice/e2e/internal/image"
)

func TestPushKeepsNameAndTagUnderTheRegistry(t *testing.T) {
	t.Setenv("DOCKER_CONFIG", t.TempDir())
	server := httptest.NewServer(registry.New(registry.Logger(log.New(io.Discard, "", 0))))
	defer server.Close()
	dir, prefix := t.TempDir(), server.Listener.Addr().String()+"/team"
	img := image.Image{Name: "localhost/gpuslice-agent:v1.2.3", Programs: []string{"/bin/true"}, Compress: true}
	if err := img.Write(filepath.Join(dir, "agent.tar")); err != nil {
		t.Fatal(err)
	}

	if err := pushImages(t.Context(), dir, prefix+"/"); err != nil {
		t.Fatal(err)
	}

	tag, err := name.NewTag(prefix + "/gpuslice-agent:v1.2.3")
	if err != nil {
		t.Fatal(err)
	}
	pulled, err := remote.Image(tag)
	if err != nil {
		t.Fatal(err)
	}
	config, err := pulled.ConfigFile()
	if err != nil || !slices.Equal(config.Config.Entrypoint, []string{"/usr/local/bin/true"}) {
		t.Errorf("pulled an image with the configuration %+v, %v", config, err)
	}
}
