package main

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// peer is the process at the other end of a connection.
type peer struct {
	pid int
	uid uint32
	// namespaces are the pid namespaces that can see it, its own first, as far
	// as the daemon may look.
	namespaces []namespace
}

type namespace struct {
	inode uint64
	// pid is the peer's pid as seen from this namespace.
	pid int
}

func identify(conn *net.UnixConn) (peer, error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return peer{}, err
	}
	var cred *unix.Ucred
	var credErr error
	err = raw.Control(func(fd uintptr) { cred, credErr = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) })
	if err = errors.Join(err, credErr); err != nil {
		return peer{}, err
	}
	return peer{pid: int(cred.Pid), uid: cred.Uid, namespaces: namespacesOf(int(cred.Pid))}, nil
}

func namespacesOf(pid int) []namespace {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	if err != nil {
		return nil
	}
	_, line, _ := strings.Cut(string(status), "NSpid:")
	line, _, _ = strings.Cut(line, "\n")

	var found []namespace
	fd, err := unix.Open(fmt.Sprintf("/proc/%d/ns/pid", pid), unix.O_RDONLY|unix.O_CLOEXEC, 0)
	for _, field := range slices.Backward(strings.Fields(line)) {
		var stat unix.Stat_t
		if err != nil || unix.Fstat(fd, &stat) != nil {
			break
		}
		inner, _ := strconv.Atoi(field)
		found = append(found, namespace{inode: stat.Ino, pid: inner})
		child := fd
		fd, err = unix.IoctlRetInt(child, unix.NS_GET_PARENT)
		unix.Close(child)
	}
	if err == nil {
		unix.Close(fd)
	}
	return found
}

// pidFor is p's pid as caller sees it, if it does.
func (p peer) pidFor(caller peer) (pid int, visible bool) {
	if len(caller.namespaces) <= 1 { // the daemon's own namespace
		return p.pid, true
	}
	for _, ns := range p.namespaces {
		if ns.inode == caller.namespaces[0].inode {
			return ns.pid, true
		}
	}
	return p.pid, false
}

// runnable reports whether any of p's threads is running or waiting for a CPU.
func (p peer) runnable() bool {
	tasks := fmt.Sprintf("/proc/%d/task", p.pid)
	threads, _ := os.ReadDir(tasks)
	return slices.ContainsFunc(threads, func(thread os.DirEntry) bool {
		stat, _ := os.ReadFile(filepath.Join(tasks, thread.Name(), "stat"))
		return bytes.HasPrefix(stat[bytes.LastIndexByte(stat, ')')+1:], []byte(" R"))
	})
}
