package cgroup

import (
	"io/fs"
	"path/filepath"
)

// FindFirst returns a container's first process. If its pid is not known, as
// with CRI-O before 1.36, pid is 0 and the oldest process in its cgroup is taken.
func (t *Tree) FindFirst(containerID string, pid int) (*Process, error) {
	if pid != 0 {
		return t.findIn(containerID, pid)
	}
	var first *Process
	for _, pid := range t.pidsOf(containerID) {
		p, err := t.findIn(containerID, pid)
		if err != nil {
			continue
		}
		// Start times count in hundredths of a second, and pids wrap round only rarely.
		if first == nil || p.started < first.started || p.started == first.started && p.PID < first.PID {
			first, p = p, first
		}
		if p != nil {
			p.Close()
		}
	}
	if first == nil {
		return nil, ErrGone
	}
	return first, nil
}

// findIn is Find for a process that must be in the given container.
func (t *Tree) findIn(containerID string, pid int) (*Process, error) {
	p, err := t.Find(pid)
	if err == nil && p.ContainerID != containerID {
		p.Close()
		return nil, ErrGone
	}
	return p, err
}

// pidsOf lists the processes in a container's cgroup and below it.
func (t *Tree) pidsOf(containerID string) (pids []int) {
	// Cgroups come and go during the walk, so one that cannot be read is no error.
	_ = filepath.WalkDir(t.freezer.dir, func(dir string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.IsDir() {
			return nil
		}
		if owner, _ := ownerOf(dir); owner.ContainerID == containerID {
			inside, _ := members(dir)
			pids = append(pids, inside...)
		} else if owner.ContainerID != "" {
			return fs.SkipDir
		}
		return nil
	})
	return pids
}
