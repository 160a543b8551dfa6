// Package supervisor runs the sandbox's processes on behalf of a client, which
// may come and go. It restarts nothing by itself, so tests decide what is down.
package supervisor

import (
	"context"
	"fmt"
	"net"
	"net/rpc"
	"os"
	"os/signal"
	"path/filepath"
	"sync"
	"syscall"
)

// Process is a program to run. Its output is appended to its log.
type Process struct {
	Name string
	// Command is the program's full path, then its arguments.
	Command []string
	Env     []string
}

// Kill asks for a signal to be sent to a named process.
type Kill struct {
	Name   string
	Signal syscall.Signal
}

// SocketPath is where the supervisor of dir listens.
func SocketPath(dir string) string { return filepath.Join(dir, "supervisor.sock") }

// LogPath is where a process's output goes.
func LogPath(dir, name string) string { return filepath.Join(dir, name+".log") }

type child struct {
	Process
	// pid is 0 once the process has been reaped.
	pid int
}

// Service is the supervisor's side of Client.
type Service struct {
	dir      string
	shutdown context.CancelFunc

	// mu is held across both forking and reaping, so a recorded pid is never stale.
	mu       sync.Mutex
	children map[string]*child
}

// Serve answers clients until ctx ends or one asks for a shutdown, then kills
// its processes. It reaps orphans too, as pid 1 must.
func Serve(ctx context.Context, dir string) error {
	ctx, shutdown := context.WithCancel(ctx)
	defer shutdown()
	s := &Service{dir: dir, shutdown: shutdown, children: map[string]*child{}}
	server := rpc.NewServer()
	if err := server.Register(s); err != nil {
		return err
	}
	exits := make(chan os.Signal, 1)
	signal.Notify(exits, syscall.SIGCHLD)
	listener, err := net.Listen("unix", SocketPath(dir))
	if err != nil {
		return err
	}
	go server.Accept(listener)

	for {
		select {
		case <-exits:
			s.reap()
		case <-ctx.Done():
			s.killAll()
			return nil
		}
	}
}

func (s *Service) reap() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for {
		pid, _ := syscall.Wait4(-1, nil, syscall.WNOHANG, nil)
		if pid <= 0 {
			return
		}
		for _, c := range s.children {
			if c.pid == pid {
				c.pid = 0
			}
		}
	}
}

// killAll keeps the lock, so that nothing starts afterwards.
func (s *Service) killAll() {
	s.mu.Lock()
	for _, c := range s.children {
		if c.pid != 0 {
			_ = syscall.Kill(-c.pid, syscall.SIGKILL)
			_, _ = syscall.Wait4(c.pid, nil, 0, nil)
		}
	}
}

// Start starts a process. With no command it starts the named one as it was.
func (s *Service) Start(p Process, _ *struct{}) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	earlier, known := s.children[p.Name]
	switch {
	case known && earlier.pid != 0:
		return fmt.Errorf("%s is already running", p.Name)
	case known && len(p.Command) == 0:
		p = earlier.Process
	case len(p.Command) == 0:
		return fmt.Errorf("no process is named %s", p.Name)
	}
	log, err := os.OpenFile(LogPath(s.dir, p.Name), os.O_CREATE|os.O_APPEND|os.O_WRONLY, 0o644)
	if err != nil {
		return err
	}
	defer log.Close()
	pid, err := syscall.ForkExec(p.Command[0], p.Command, &syscall.ProcAttr{
		Dir: s.dir, Env: p.Env, Files: []uintptr{os.Stdin.Fd(), log.Fd(), log.Fd()},
		Sys: &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL},
	})
	if err != nil {
		return fmt.Errorf("starting %s: %w", p.Command[0], err)
	}
	s.children[p.Name] = &child{Process: p, pid: pid}
	return nil
}

// Signal signals a process if it is running.
func (s *Service) Signal(k Kill, _ *struct{}) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	c, known := s.children[k.Name]
	if !known {
		return fmt.Errorf("no process is named %s", k.Name)
	}
	if c.pid == 0 {
		return nil
	}
	return syscall.Kill(c.pid, k.Signal)
}

// PIDs lists every process that was ever started. One that has exited has pid 0.
func (s *Service) PIDs(_ struct{}, pids *map[string]int) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	for name, c := range s.children {
		(*pids)[name] = c.pid
	}
	return nil
}

// Shutdown makes Serve return.
func (s *Service) Shutdown(struct{}, *struct{}) error {
	s.shutdown()
	return nil
}
