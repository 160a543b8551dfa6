package cgroup

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
)

// penName is the name of every pen. A later run of the agent finds them by it.
const penName = "gpuslice-pause"

// pen is a child of a container's cgroup that holds only its GPU processes.
// Freezing the container's own cgroup would make exec, and so exec probes, fail.
// A pen has no controllers of its own, so the container's limits hold in it unchanged.
type pen struct {
	dir                  string
	file, frozen, thawed string
}

func (t *Tree) pen(dir string) pen {
	if t.freezer.controller == "" {
		return pen{dir: dir, file: filepath.Join(dir, "cgroup.freeze"), frozen: "1", thawed: "0"}
	}
	return pen{dir: dir, file: filepath.Join(dir, "freezer.state"), frozen: "FROZEN", thawed: "THAWED"}
}

func (p pen) freeze() error { return write(p.file, p.frozen) }
func (p pen) thaw() error   { return write(p.file, p.thawed) }

// enclose moves a process into the pen below its cgroup, unless it is there already.
func (t *Tree) enclose(process *Process) (pen, error) {
	in, err := process.prove()
	if err != nil {
		return pen{}, err
	}
	dir := t.freezer.folder(in[t.freezer.controller])
	if filepath.Base(dir) == penName {
		return t.pen(dir), nil
	}
	p := t.pen(filepath.Join(dir, penName))
	if err := os.Mkdir(p.dir, 0o755); err != nil && !errors.Is(err, fs.ErrExist) {
		return pen{}, err
	}
	if err := move(process.PID, p.dir); err != nil {
		_ = os.Remove(p.dir) // Fails, as it should, if others are inside.
		return pen{}, err
	}
	return p, nil
}

// keepOnly moves all other processes, such as children born in the pen, back out.
func (p pen) keepOnly(pids []int) error {
	inside, err := members(p.dir)
	errs := []error{ignoreGone(err)}
	for _, pid := range inside {
		if !slices.Contains(pids, pid) {
			errs = append(errs, ignoreGone(move(pid, filepath.Dir(p.dir))))
		}
	}
	return errors.Join(errs...)
}

// release thaws the pen, empties it and removes it.
func (p pen) release() error {
	if err := p.thaw(); err != nil {
		return ignoreGone(err)
	}
	err := p.keepOnly(nil)
	// A process that is just ending keeps the pen from being removed. It then goes with its container.
	_ = os.Remove(p.dir)
	return err
}
