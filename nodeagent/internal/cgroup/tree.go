package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// Tree is the node's cgroup file system.
type Tree struct {
	// freezer pauses processes, and limits is where the driver's limits are set. On v2 they are the same.
	freezer, limits hierarchy
}

// hierarchy is one mounted tree of cgroups.
type hierarchy struct {
	dir string
	// controller is empty on v2.
	controller string
	// origin is the folder of the cgroup that /proc calls base. They are dir
	// and "/", unless the mount and this process's cgroup namespace have different roots.
	origin, base string
}

// Open returns the tree that is mounted at root. Without one, processes can
// still be found and killed, and CanPause says what is wrong.
func Open(root string) *Tree {
	var stat unix.Statfs_t
	if unix.Statfs(root, &stat) == nil && stat.Type == unix.CGROUP2_SUPER_MAGIC {
		h := openHierarchy(root, "")
		return &Tree{freezer: h, limits: h}
	}
	return &Tree{
		freezer: openHierarchy(filepath.Join(root, "freezer"), "freezer"),
		limits:  openHierarchy(filepath.Join(root, "memory"), "memory"),
	}
}

func openHierarchy(dir, controller string) hierarchy {
	h := hierarchy{dir: dir, controller: controller, origin: dir}
	mounts, _ := procfs.GetMounts()
	own, _ := readMembership(os.Getpid())
	for _, m := range mounts {
		if m.MountPoint == dir {
			h.origin, h.base = findOrigin(dir, m.Root, own[controller], os.Getpid())
		}
	}
	return h
}

// findOrigin maps the cgroup names in /proc to folders of the mount. If the cgroup
// namespace's root lies below the mount's, the kernel gives only the depth, as in "/../..".
// The origin is then found by looking at that depth for pid, whose cgroup is named own.
func findOrigin(dir, mountRoot, own string, pid int) (origin, base string) {
	depth := strings.Count(mountRoot, "/..")
	if depth == 0 {
		return dir, mountRoot
	}
	candidates, _ := filepath.Glob(dir + strings.Repeat("/*", depth))
	for _, candidate := range candidates {
		if pids, _ := members(filepath.Join(candidate, own)); slices.Contains(pids, pid) {
			return candidate, "/"
		}
	}
	return dir, mountRoot
}

// folder returns where a cgroup, as /proc names it, is mounted.
func (h hierarchy) folder(cgroup string) string {
	if below, found := strings.CutPrefix(cgroup+"/", h.base+"/"); found {
		cgroup = "/" + below
	}
	return path.Join(h.origin, cgroup)
}

// CanPause returns why processes cannot be paused, or nil if they can.
func (t *Tree) CanPause() error {
	if err := unix.Access(filepath.Join(t.freezer.dir, procsFile), unix.W_OK); err != nil {
		return fmt.Errorf("the cgroups at %s are not writable: %w", t.freezer.dir, err)
	}
	return nil
}

// Scratch calls try with an empty cgroup, in the hierarchy that the driver's limits are set on.
func (t *Tree) Scratch(try func(dir string) error) error {
	dir, err := os.MkdirTemp(t.limits.dir, "gpuslice-probe-")
	if err != nil {
		return err
	}
	return errors.Join(try(dir), os.Remove(dir))
}

// ThawAll thaws every process that any run of the agent has left paused.
func (t *Tree) ThawAll() error {
	var errs []error
	// Cgroups come and go during the walk, so one that cannot be read is no error.
	_ = filepath.WalkDir(t.freezer.dir, func(dir string, entry fs.DirEntry, err error) error {
		if err != nil || entry.Name() != freezerName {
			return nil
		}
		errs = append(errs, t.freezerAt(dir).release())
		return fs.SkipDir
	})
	return errors.Join(errs...)
}

const procsFile = "cgroup.procs"

func members(dir string) ([]int, error) {
	text, err := os.ReadFile(filepath.Join(dir, procsFile))
	var pids []int
	for field := range strings.FieldsSeq(string(text)) {
		if pid, err := strconv.Atoi(field); err == nil && pid > 0 {
			pids = append(pids, pid)
		}
	}
	return pids, err
}

// move puts a process, with all of its threads, in a cgroup.
func move(pid int, dir string) error {
	return write(filepath.Join(dir, procsFile), strconv.Itoa(pid))
}

// write sets a control file. It avoids package os, which would add each
// file to the poller: a pulse must cost next to nothing.
func write(file, value string) error {
	fd, err := unix.Open(file, unix.O_WRONLY|unix.O_CLOEXEC, 0)
	if err == nil {
		_, err = unix.Write(fd, []byte(value))
		_ = unix.Close(fd)
	}
	if err != nil {
		return &fs.PathError{Op: "write", Path: file, Err: err}
	}
	return nil
}

// gone reports whether an error only says that a process or a cgroup has ended.
func gone(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ESRCH) || errors.Is(err, unix.ENODEV) || errors.Is(err, os.ErrProcessDone)
}

func ignoreGone(err error) error {
	if gone(err) {
		return nil
	}
	return err
}
