// Package isolate keeps a Kubernetes node off the machine that it runs on. The
// node gets its own cgroups, processes, mounts and network, and the network has
// no way out. All of it needs root.
package isolate

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

const namespaces = unix.CLONE_NEWNS | unix.CLONE_NEWNET | unix.CLONE_NEWPID | unix.CLONE_NEWUTS | unix.CLONE_NEWIPC | unix.CLONE_NEWCGROUP

// Run runs cmd as pid 1 of new namespaces, in new cgroups of the given name,
// until it exits or ctx ends. When Run returns, every process that cmd started
// is dead and the cgroups are gone.
func Run(ctx context.Context, name string, cmd *exec.Cmd, started func(pid int) error) error {
	trees, err := hierarchies()
	if err != nil {
		return err
	}
	// Its output closing is the sign that cmd is exiting. Wait would not return
	// while a frozen process keeps the pid namespace alive.
	output, err := cmd.StdoutPipe()
	if err != nil {
		return err
	}
	if err = startIn(trees, name, cmd); err == nil {
		exiting, noticeExit := context.WithCancel(ctx)
		go func() {
			defer noticeExit()
			_, _ = io.Copy(io.Discard, output)
		}()
		if err = started(cmd.Process.Pid); err == nil {
			<-exiting.Done()
		}
		_ = cmd.Process.Kill()
		defer func() { _ = cmd.Wait() }() // It was killed, and has reported its own errors.
	}
	// All at once, since none empties before the freezer's has been thawed.
	var removals sync.WaitGroup
	failures := make([]error, len(trees))
	for i, tree := range trees {
		removals.Go(func() { failures[i] = remove(tree.child(name)) })
	}
	removals.Wait()
	return errors.Join(err, errors.Join(failures...))
}

// startIn starts cmd in the new cgroups, so that its cgroup namespace is rooted there.
func startIn(trees []hierarchy, name string, cmd *exec.Cmd) (err error) {
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: namespaces}
	for _, tree := range trees {
		if err := tree.create(name); err != nil {
			return err
		}
		if tree.unified() {
			// cmd could not hand its controllers down while this process stood in its cgroup.
			dir, err := os.Open(tree.child(name))
			if err != nil {
				return err
			}
			defer dir.Close()
			cmd.SysProcAttr.UseCgroupFD, cmd.SysProcAttr.CgroupFD = true, int(dir.Fd())
			continue
		}
		// On cgroup v1 a child starts where its parent stands.
		defer func() { err = errors.Join(err, join(tree.own)) }()
		if err := join(tree.child(name)); err != nil {
			return err
		}
	}
	return cmd.Start()
}

// Start starts cmd in the mount, network and pid namespaces of another process.
func Start(pid int, cmd *exec.Cmd) error {
	if cmd.Dir == "" {
		cmd.Dir, _ = os.Getwd() // Joining a mount namespace resets the working directory.
	}
	result := make(chan error)
	go func() {
		// The thread is never unlocked, so the runtime discards it afterwards.
		runtime.LockOSThread()
		if err := enter(pid); err != nil {
			result <- fmt.Errorf("entering the sandbox: %w", err)
			return
		}
		result <- cmd.Start()
	}()
	return <-result
}

func enter(pid int) error {
	if err := unix.Unshare(unix.CLONE_FS); err != nil {
		return err
	}
	// The mount namespace is last, as it changes what /proc shows.
	for _, kind := range []string{"net", "uts", "pid", "mnt"} {
		file, err := os.Open(fmt.Sprintf("/proc/%d/ns/%s", pid, kind))
		if err != nil {
			return err
		}
		if err := errors.Join(unix.Setns(int(file.Fd()), 0), file.Close()); err != nil {
			return err
		}
	}
	return nil
}
