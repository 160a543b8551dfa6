package image

import (
	"debug/elf"
	"fmt"
	"io"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/gpuslice/gpuslice/e2e/internal/tools"
)

var loadedLibrary = regexp.MustCompile(`(?m)(/\S+) \(0x[0-9a-f]+\)$`)

// sharedLibraries returns the libraries that the programs load, and the named
// ones from beside libc. Each keeps its path, where the loader looks for it.
func sharedLibraries(programs, named []string) (map[string]string, error) {
	files := map[string]string{}
	for _, program := range programs {
		loader, err := loaderOf(program)
		if err != nil {
			return nil, err
		}
		if loader == "" {
			continue
		}
		files[loader] = loader
		listing, err := tools.Output(exec.Command("ldd", program))
		if err != nil {
			return nil, err
		}
		for _, match := range loadedLibrary.FindAllStringSubmatch(listing, -1) {
			library := filepath.Clean(match[1])
			files[library] = library
			if filepath.Base(library) != "libc.so.6" {
				continue
			}
			for _, name := range named {
				sibling := filepath.Join(filepath.Dir(library), name)
				files[sibling] = sibling
			}
		}
	}
	return files, nil
}

// loaderOf returns the dynamic loader that a program names, if any. One that is
// position-independent needs it even where ldd lists nothing.
func loaderOf(program string) (string, error) {
	file, err := elf.Open(program)
	if err != nil {
		return "", fmt.Errorf("reading %s: %w", program, err)
	}
	defer file.Close()
	for _, segment := range file.Progs {
		if segment.Type == elf.PT_INTERP {
			path, err := io.ReadAll(segment.Open())
			return strings.TrimRight(string(path), "\x00"), err
		}
	}
	return "", nil
}
