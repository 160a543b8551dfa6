package cgroup

import (
	"errors"
	"os"
	"path"
	"strings"

	"github.com/prometheus/procfs"
)

// InContainer reports whether a process runs in the container. The caller must be in the node's cgroup namespace.
func InContainer(pid int, containerID string) bool {
	in, _ := readMembership(pid)
	for _, cgroup := range in {
		if strings.Contains(cgroup, containerID) {
			owner, _ := ownerOf(cgroup)
			return owner.ContainerID == containerID
		}
	}
	return false
}

// JoinInit moves this process into the cgroups of pid 1, which last as long as the node and need no cleaning up.
// The caller must be in the node's mount and cgroup namespaces.
func JoinInit() error {
	mounts, mountsErr := procfs.GetMounts()
	in, err := readMembership(1)
	errs := []error{mountsErr, err}
	for controller, cgroup := range in {
		for _, m := range mounts {
			if mountsController(m, controller) {
				h := hierarchy{origin: m.MountPoint, base: m.Root}
				errs = append(errs, move(os.Getpid(), h.folder(cgroup)))
				break
			}
		}
	}
	return errors.Join(errs...)
}

func mountsController(m *procfs.MountInfo, controller string) bool {
	const root = "/sys/fs/cgroup"
	if m.MountPoint != root && path.Dir(m.MountPoint) != root {
		return false
	}
	if controller == "" {
		return m.FSType == "cgroup2"
	}
	key, name, _ := strings.Cut(controller, "=")
	value, found := m.SuperOptions[key]
	return m.FSType == "cgroup" && found && value == name
}
