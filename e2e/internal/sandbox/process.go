package sandbox

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/gpuslice/gpuslice/e2e/internal/isolate"
	"github.com/gpuslice/gpuslice/e2e/internal/supervisor"
)

// StartProcess starts a program in the sandbox under a name of the caller's
// choice. It runs until it is stopped or the sandbox ends.
func (s *Sandbox) StartProcess(name, program string, args ...string) error {
	return s.startProcess(name, program, args, nil)
}

func (s *Sandbox) startProcess(name, program string, args, env []string) error {
	return s.supervisor.Start(supervisor.Process{
		Name:    name,
		Command: append([]string{s.Program(program)}, args...),
		Env:     slices.Concat(s.environment(), env, []string{"HOME=" + s.Dir}),
	})
}

// Signal signals a named process.
func (s *Sandbox) Signal(name string, signal syscall.Signal) error {
	return s.supervisor.Signal(name, signal)
}

// Stop signals a named process and waits until it has exited. The sandbox's own
// are etcd, kube-apiserver, kube-controller-manager, kube-scheduler and fakegpu,
// and with a kubelet also containerd, kubelet and dns.
func (s *Sandbox) Stop(ctx context.Context, name string, signal syscall.Signal) error {
	if err := s.Signal(name, signal); err != nil {
		return err
	}
	return Await(ctx, name+" to exit", func(context.Context) error {
		pid, err := s.PID(name)
		if pid != 0 {
			return errors.New("it is running")
		}
		return err
	})
}

// Resume starts a process that has exited, as it was started before.
func (s *Sandbox) Resume(name string) error {
	return s.supervisor.Start(supervisor.Process{Name: name})
}

// PID returns a process's id inside the sandbox, or 0 if it is not running.
func (s *Sandbox) PID(name string) (int, error) {
	pids, err := s.supervisor.PIDs()
	return pids[name], err
}

// LogTail returns the last lines that a process wrote.
func (s *Sandbox) LogTail(name string, lines int) string {
	log, _ := os.ReadFile(supervisor.LogPath(s.Dir, name))
	all := strings.Split(strings.TrimSpace(string(log)), "\n")
	return strings.Join(all[max(0, len(all)-lines):], "\n")
}

// awaitProcess is Await for something that a process must bring about.
func (s *Sandbox) awaitProcess(ctx context.Context, name string, check func(context.Context) error) error {
	err := Await(ctx, name, func(ctx context.Context) error {
		if pid, err := s.PID(name); err != nil || pid == 0 {
			return fatal{errors.Join(errors.New("it exited"), err)}
		}
		return check(ctx)
	})
	if err != nil && ctx.Err() == nil {
		return fmt.Errorf("%w\n%s", err, s.LogTail(name, 20))
	}
	return err
}

// Command prepares a command for StartCommand, with the sandbox's PATH and KUBECONFIG.
func (s *Sandbox) Command(ctx context.Context, program string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, s.Program(program), args...)
	cmd.Env = append(os.Environ(), s.environment()...)
	return cmd
}

// StartCommand starts cmd on the node: among its files and processes, and on its network.
func (s *Sandbox) StartCommand(cmd *exec.Cmd) error {
	if s.Mode == ProcessesOnly {
		return cmd.Start()
	}
	pid, err := s.initPID()
	if err != nil {
		return err
	}
	return isolate.Start(pid, cmd)
}

// Exec runs a command on the node and returns its standard output. An error
// carries its standard error.
func (s *Sandbox) Exec(ctx context.Context, program string, args ...string) (string, error) {
	var stdout, stderr bytes.Buffer
	cmd := s.Command(ctx, program, args...)
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	err := s.StartCommand(cmd)
	if err == nil {
		err = cmd.Wait()
	}
	if err != nil {
		err = fmt.Errorf("%s %s: %w\n%s", program, strings.Join(args, " "), err, bytes.TrimSpace(stderr.Bytes()))
	}
	return stdout.String(), err
}

// HostPath returns the path by which this process reaches a file of the node,
// such as one under its /run, /proc or /sys/fs/cgroup.
func (s *Sandbox) HostPath(path string) string {
	pid, err := s.initPID()
	if err != nil {
		return path
	}
	return fmt.Sprintf("/proc/%d/root%s", pid, path)
}

func (s *Sandbox) initPID() (int, error) {
	text, err := os.ReadFile(s.file("init.pid"))
	if err != nil {
		return 0, err
	}
	return strconv.Atoi(string(text))
}

// FreeAddress returns a loopback address on which nothing listens. Its port is
// below the kernel's ephemeral range, so no outgoing connection takes it.
func FreeAddress() (string, error) {
	var err error
	for range 100 {
		var listener net.Listener
		if listener, err = net.Listen("tcp", fmt.Sprintf("127.0.0.1:%d", 11000+rand.IntN(19000))); err == nil {
			return listener.Addr().String(), listener.Close()
		}
	}
	return "", err
}

func loopbackURL(scheme string) (string, error) {
	address, err := FreeAddress()
	return scheme + "://" + address, err
}
