package sandbox

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"syscall"

	"github.com/gpuslice/gpuslice/e2e/internal/supervisor"
	"github.com/gpuslice/gpuslice/e2e/internal/tools"
)

// launch starts the init program, which owns the sandbox from then on. It holds
// the lock beside the sandbox's folder until it has removed everything.
func (s *Sandbox) launch(ctx context.Context, detached bool) error {
	if _, err := s.supervisor.PIDs(); err == nil {
		return fmt.Errorf("a sandbox is already running in %s: end it with `bin/sandbox down`", s.Dir)
	}
	lock, err := os.OpenFile(s.Dir+".lock", os.O_CREATE|os.O_RDWR|syscall.O_NOFOLLOW, 0o600)
	if err != nil {
		return err
	}
	defer lock.Close()
	if err := syscall.Flock(int(lock.Fd()), syscall.LOCK_EX); err != nil {
		return err
	}
	if err := errors.Join(lock.Truncate(0), os.RemoveAll(s.Dir), os.Mkdir(s.Dir, 0o700)); err != nil {
		return err
	}

	cmd := exec.Command(s.Program("init"), "-dir", s.Dir)
	// The lock file doubles as init's log, since it outlives the folder.
	cmd.Stderr, cmd.ExtraFiles = lock, []*os.File{lock}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		return err
	}
	defer listener.Close()
	s.Server = "https://" + listener.Addr().String()
	if s.Mode == WithKubelet {
		socket, err := listener.File()
		if err != nil {
			return err
		}
		defer socket.Close()
		cmd.Args, cmd.ExtraFiles = append(cmd.Args, "-isolate"), append(cmd.ExtraFiles, socket)
	} else if s.Server, err = loopbackURL("https"); err != nil {
		return err
	}
	if !detached {
		theirs, ours, err := os.Pipe()
		if err != nil {
			return err
		}
		defer theirs.Close()
		cmd.Args, cmd.Stdin, s.lifeline = append(cmd.Args, "-attached"), theirs, ours
	}
	if err := cmd.Start(); err != nil {
		return err
	}

	exited := make(chan error, 1)
	go func() { exited <- cmd.Wait() }()
	err = Await(ctx, "the sandbox's supervisor", func(context.Context) error {
		if len(exited) > 0 {
			log, _ := os.ReadFile(lock.Name())
			return fatal{fmt.Errorf("it exited: %s", log)}
		}
		_, err := s.supervisor.PIDs()
		return err
	})
	if err != nil {
		_ = cmd.Process.Signal(syscall.SIGTERM) // It cleans up, unless it has already.
	}
	return err
}

// Down ends the sandbox, and returns once all that it started and wrote is gone.
func (s *Sandbox) Down() error { return down(s.Dir) }

// Down ends the named sandbox, if it is running.
func Down(name string) error {
	dir, err := dirOf(name)
	if err != nil {
		return err
	}
	return down(dir)
}

func down(dir string) error {
	supervisor.Client(dir).Shutdown()
	unlock, err := tools.Lock(dir + ".lock")
	if err != nil {
		return err
	}
	defer unlock()
	_, left := os.Stat(dir)
	log, _ := os.ReadFile(dir + ".lock")
	if err := os.Remove(dir + ".lock"); err != nil {
		return err
	}
	if left == nil || len(log) > 0 {
		return fmt.Errorf("the sandbox in %s did not end cleanly: %s", dir, log)
	}
	return nil
}
