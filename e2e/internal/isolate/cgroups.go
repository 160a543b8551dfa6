package isolate

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/prometheus/procfs"
)

const cgroupRoot = "/sys/fs/cgroup"

// hierarchy is one mounted cgroup tree.
type hierarchy struct {
	mountPoint string
	// controllers are the mount options that select a v1 hierarchy. They are empty for v2.
	controllers []string
	// own is the folder of this process's cgroup.
	own string
}

func hierarchies() ([]hierarchy, error) {
	self, err := procfs.Self()
	if err != nil {
		return nil, err
	}
	mounts, err := self.MountInfo()
	if err != nil {
		return nil, err
	}
	memberships, err := self.Cgroups()
	if err != nil {
		return nil, err
	}
	var found []hierarchy
	for _, membership := range memberships {
		i := slices.IndexFunc(mounts, func(m *procfs.MountInfo) bool {
			return strings.HasPrefix(m.MountPoint, cgroupRoot) && holds(m, membership)
		})
		if i >= 0 {
			own := filepath.Join(mounts[i].MountPoint, strings.TrimPrefix(membership.Path, mounts[i].Root))
			found = append(found, hierarchy{mountPoint: mounts[i].MountPoint, controllers: membership.Controllers, own: own})
		}
	}
	return found, nil
}

func holds(mount *procfs.MountInfo, membership procfs.Cgroup) bool {
	if len(membership.Controllers) == 0 {
		return mount.FSType == "cgroup2"
	}
	key, value, _ := strings.Cut(membership.Controllers[0], "=")
	got, has := mount.SuperOptions[key]
	return mount.FSType == "cgroup" && has && got == value
}

// unified reports whether this is the only hierarchy, as on a cgroup v2 machine.
func (h hierarchy) unified() bool { return h.mountPoint == cgroupRoot }

// child returns the folder of the named sandbox's cgroup. On cgroup v2 a cgroup
// with processes cannot hand controllers down, so there it hangs from the root.
func (h hierarchy) child(name string) string {
	if h.unified() {
		return filepath.Join(h.mountPoint, name)
	}
	return filepath.Join(h.own, name)
}

func (h hierarchy) create(name string) error {
	dir := h.child(name)
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	switch {
	case h.unified():
		return delegate(h.mountPoint)
	case slices.Contains(h.controllers, "cpuset"):
		// A new v1 cpuset is empty, and takes no process until it is filled.
		return errors.Join(copyFile(h.own, dir, "cpuset.cpus"), copyFile(h.own, dir, "cpuset.mems"))
	case slices.Contains(h.controllers, "cpu"):
		// A whole cluster should weigh more than one compiler that runs beside it.
		return write(dir, "cpu.shares", "8192")
	}
	return nil
}

// delegate hands all of a v2 cgroup's controllers to its children.
func delegate(dir string) error {
	controllers, err := os.ReadFile(filepath.Join(dir, "cgroup.controllers"))
	if err != nil {
		return err
	}
	for controller := range strings.FieldsSeq(string(controllers)) {
		if err := write(dir, "cgroup.subtree_control", "+"+controller); err != nil {
			return fmt.Errorf("enabling the %s controller: %w", controller, err)
		}
	}
	return nil
}

func join(dir string) error { return write(dir, "cgroup.procs", strconv.Itoa(os.Getpid())) }

// remove deletes a tree of cgroups whose processes have been killed. It thaws
// as it goes, because on cgroup v1 a frozen process does not die until then.
func remove(root string) error {
	deadline := time.Now().Add(time.Minute)
	for {
		var dirs []string
		_ = filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
			if err == nil && entry.IsDir() {
				dirs = append(dirs, path)
			}
			return nil
		})
		var err error
		for _, dir := range slices.Backward(dirs) {
			_ = write(dir, "freezer.state", "THAWED") // Only the freezer's hierarchy has the file.
			err = os.Remove(dir)
		}
		if err == nil || time.Now().After(deadline) {
			return err
		}
		time.Sleep(50 * time.Millisecond)
	}
}

func copyFile(from, to, name string) error {
	content, err := os.ReadFile(filepath.Join(from, name))
	if err != nil {
		return err
	}
	return write(to, name, string(content))
}

func write(dir, name, content string) error {
	file, err := os.OpenFile(filepath.Join(dir, name), os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	_, err = file.WriteString(content)
	return errors.Join(err, file.Close())
}
