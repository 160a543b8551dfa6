package launcher

import (
	"context"
	"crypto/rand"
	"fmt"
	"os/exec"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gpuslice/gpuslice/nodeagent/internal/gate"
	"github.com/gpuslice/gpuslice/nodeagent/internal/gate/call"
)

// Run starts cmd under a gate of its own, as a container runtime would, and returns the gate's ID. The caller waits for cmd.
// It gets a session of its own, whose processes count against the limits. It must have no Pdeathsig.
func (l *Launcher) Run(ctx context.Context, cmd *exec.Cmd, limits []gate.Limit) (string, error) {
	id := rand.Text()
	if err := l.start(ctx, id, gate.Spec{Limits: limits}); err != nil {
		return "", fmt.Errorf("starting a gate: %w", err)
	}
	if err := l.exec(id, cmd); err != nil {
		l.Remove(id)
		return "", err
	}
	return id, nil
}

// exec starts cmd under a gate that runs.
func (l *Launcher) exec(id string, cmd *exec.Cmd) error {
	if cmd.SysProcAttr == nil {
		cmd.SysProcAttr = &syscall.SysProcAttr{}
	}
	cmd.SysProcAttr.Setsid, cmd.SysProcAttr.Setpgid = true, false
	return startAfter(cmd, func() error {
		listener, err := installFilter()
		if err != nil {
			return fmt.Errorf("installing the seccomp filter: %w", err)
		}
		defer unix.Close(listener)
		if err := handOver(listener, l.folder(id).Socket()); err != nil {
			return fmt.Errorf("handing the listener to the gate: %w", err)
		}
		return nil
	})
}

// installFilter makes the calling thread and its children show their calls to the listener that it returns.
func installFilter() (int, error) {
	const (
		load, and, ret = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, unix.BPF_ALU | unix.BPF_AND | unix.BPF_K, unix.BPF_RET | unix.BPF_K
		ifEqual        = unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K
		// Offsets in the kernel's seccomp_data.
		number, request = 0, 24
	)
	count := uint8(len(call.Requests))
	filter := []unix.SockFilter{
		{Code: load, K: number}, {Code: ifEqual, K: unix.SYS_IOCTL, Jf: 2 + count},
		{Code: load, K: request}, {Code: and, K: call.RequestMask},
	}
	for i, gated := range call.Requests {
		filter = append(filter, unix.SockFilter{Code: ifEqual, K: uint32(gated), Jt: count - uint8(i)})
	}
	filter = append(filter, unix.SockFilter{Code: ret, K: unix.SECCOMP_RET_ALLOW}, unix.SockFilter{Code: ret, K: unix.SECCOMP_RET_USER_NOTIF})
	if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
		return 0, err
	}
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	listener, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, unix.SECCOMP_FILTER_FLAG_NEW_LISTENER, uintptr(unsafe.Pointer(&program)))
	if errno != 0 {
		return 0, errno
	}
	return int(listener), nil
}

func handOver(listener int, socket string) error {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	if err := unix.Connect(fd, &unix.SockaddrUnix{Name: socket}); err != nil {
		return err
	}
	return unix.Sendmsg(fd, []byte("{}"), unix.UnixRights(listener), nil, unix.MSG_NOSIGNAL)
}
