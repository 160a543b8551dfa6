package cgroup

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
)

// freezerName is the name of every freezer cgroup. A later run or release of the agent finds them by it.
const freezerName = "gpuslice-pause"

// freezer is a child of a container's cgroup that holds only its GPU processes.
// Freezing the container's own cgroup would make exec, and so exec probes, fail.
// A freezer has no controllers of its own, so the container's limits hold in it unchanged.
type freezer struct {
	dir                  string
	file, frozen, thawed string
}

func (t *Tree) freezerAt(dir string) freezer {
	if t.freezer.controller == "" {
		return freezer{dir: dir, file: filepath.Join(dir, "cgroup.freeze"), frozen: "1", thawed: "0"}
	}
	return freezer{dir: dir, file: filepath.Join(dir, "freezer.state"), frozen: "FROZEN", thawed: "THAWED"}
}

func (f freezer) freeze() error { return write(f.file, f.frozen) }
func (f freezer) thaw() error   { return write(f.file, f.thawed) }

// isolate moves a process into the freezer below its cgroup, unless it is there already.
func (t *Tree) isolate(process *Process) (freezer, error) {
	in, err := process.verify()
	if err != nil {
		return freezer{}, err
	}
	dir := t.freezer.folder(in[t.freezer.controller])
	if filepath.Base(dir) == freezerName {
		return t.freezerAt(dir), nil
	}
	f := t.freezerAt(filepath.Join(dir, freezerName))
	if err := os.Mkdir(f.dir, 0o755); err != nil && !errors.Is(err, fs.ErrExist) {
		return freezer{}, err
	}
	if err := move(process.PID, f.dir); err != nil {
		_ = os.Remove(f.dir) // Fails, as it should, if others are inside.
		return freezer{}, err
	}
	return f, nil
}

// keepOnly moves all other processes, such as children born in the freezer, back out.
func (f freezer) keepOnly(pids []int) error {
	inside, err := members(f.dir)
	errs := []error{ignoreGone(err)}
	for _, pid := range inside {
		if !slices.Contains(pids, pid) {
			errs = append(errs, ignoreGone(move(pid, filepath.Dir(f.dir))))
		}
	}
	return errors.Join(errs...)
}

// release thaws the freezer, empties it and removes it.
func (f freezer) release() error {
	if err := f.thaw(); err != nil {
		return ignoreGone(err)
	}
	err := f.keepOnly(nil)
	// A process that is just ending keeps the freezer from being removed. It then goes with its container.
	_ = os.Remove(f.dir)
	return err
}
