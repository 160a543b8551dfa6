package image

import (
	"debug/elf"
	"fmt"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"

	"github.com/gpuslice/gpuslice/e2e/internal/tools"
)

var loadedLibrary = regexp.MustCompile(`(?m)(/\S+) \(0x[0-9a-f]+\)$`)

// sharedLibraries returns the libraries that the programs load, and the named
// ones from beside libc. Each keeps its path, where the loader looks for it.
func sharedLibraries(programs, named []string) (map[string]string, error) {
	files := map[string]string{}
	for _, program := range programs {
		dynamic, err := isDynamic(program)
		if err != nil {
			return nil, err
		}
		if !dynamic {
			continue
		}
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

func isDynamic(program string) (bool, error) {
	file, err := elf.Open(program)
	if err != nil {
		return false, fmt.Errorf("reading %s: %w", program, err)
	}
	defer file.Close()
	return slices.ContainsFunc(file.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP }), nil
}
