// Package image builds container images from files on this machine, with no
// daemon and no base image.
package image

import (
	"archive/tar"
	"bytes"
	"cmp"
	"io"
	"maps"
	"os"
	"path"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/static"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

const programDir = "/usr/local/bin"

// Image describes an image of one layer. Equal inputs give equal bytes.
type Image struct {
	// Name is the reference, with registry and tag.
	Name string
	// Programs are copied to /usr/local/bin with the shared libraries that they
	// need. The first is the entrypoint, unless Entrypoint is set.
	Programs []string
	// Libraries names more shared libraries, to be found beside the programs' libc.
	Libraries []string
	// Files maps paths in the image to files on this machine.
	Files      map[string]string
	Entrypoint []string
	Env        []string
	User       string
	// Compress makes the image smaller to ship, and slower to write and load.
	Compress bool
}

// Write saves the image as a tar that ctr, docker and podman can load.
func (i Image) Write(file string) error {
	tag, err := name.NewTag(i.Name)
	if err != nil {
		return err
	}
	layer, err := i.layer()
	if err != nil {
		return err
	}
	entrypoint := i.Entrypoint
	if entrypoint == nil && len(i.Programs) > 0 {
		entrypoint = []string{path.Join(programDir, filepath.Base(i.Programs[0]))}
	}
	base, err := mutate.ConfigFile(empty.Image, &v1.ConfigFile{
		OS: "linux", Architecture: runtime.GOARCH, RootFS: v1.RootFS{Type: "layers"},
		Config: v1.Config{
			Entrypoint: entrypoint,
			Env:        append([]string{"PATH=" + programDir + ":/usr/bin:/bin"}, i.Env...),
			User:       cmp.Or(i.User, "0"),
		},
	})
	if err != nil {
		return err
	}
	img, err := mutate.AppendLayers(base, layer)
	if err != nil {
		return err
	}
	return tarball.WriteToFile(file, tag, img)
}

func (i Image) layer() (v1.Layer, error) {
	files, err := sharedLibraries(i.Programs, i.Libraries)
	if err != nil {
		return nil, err
	}
	for _, program := range i.Programs {
		files[path.Join(programDir, filepath.Base(program))] = program
	}
	maps.Copy(files, i.Files)

	content, err := archive(files)
	if err != nil {
		return nil, err
	}
	if !i.Compress {
		return static.NewLayer(content, types.DockerUncompressedLayer), nil
	}
	return tarball.LayerFromOpener(func() (io.ReadCloser, error) {
		return io.NopCloser(bytes.NewReader(content)), nil
	}, tarball.WithCompressedCaching)
}

func archive(files map[string]string) ([]byte, error) {
	dirs := map[string]int64{"/tmp": 0o1777}
	for file := range files {
		for dir := path.Dir(file); dir != "/"; dir = path.Dir(dir) {
			dirs[dir] = cmp.Or(dirs[dir], 0o755)
		}
	}
	var buffer bytes.Buffer
	w := tar.NewWriter(&buffer)
	for _, dir := range slices.Sorted(maps.Keys(dirs)) {
		if err := w.WriteHeader(&tar.Header{Typeflag: tar.TypeDir, Name: strings.TrimPrefix(dir, "/") + "/", Mode: dirs[dir]}); err != nil {
			return nil, err
		}
	}
	for _, file := range slices.Sorted(maps.Keys(files)) {
		content, err := os.ReadFile(files[file])
		if err != nil {
			return nil, err
		}
		if err := w.WriteHeader(&tar.Header{Name: strings.TrimPrefix(file, "/"), Mode: 0o755, Size: int64(len(content))}); err != nil {
			return nil, err
		}
		if _, err := w.Write(content); err != nil {
			return nil, err
		}
	}
	err := w.Close()
	return buffer.Bytes(), err
}
