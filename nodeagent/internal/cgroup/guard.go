package cgroup

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"
)

const (
	// guardName names the guard's process and its cgroup.
	guardName = "gpuslice-thaw-guard"
	// guardTimeout is how long the guard waits for a heartbeat before it thaws.
	guardTimeout = 2 * time.Second
)

// The guard is this program run again under another name. Doing that here means that no program can pause without it.
func init() {
	if os.Args[0] == guardName {
		runGuard(os.Stdin)
		os.Exit(0)
	}
}

// thawList holds the value that thaws each freezer, by control file. The guard reads a stream of them in JSON.
// Each is a heartbeat, and each but null replaces the last.
type thawList map[string]string

// runGuard thaws the listed freezers whenever the heartbeats stop, and returns when their sender has ended.
func runGuard(heartbeats io.Reader) {
	lists := make(chan thawList)
	go func() {
		defer close(lists)
		for decoder := json.NewDecoder(heartbeats); ; {
			var list thawList
			if decoder.Decode(&list) != nil {
				return
			}
			lists <- list
		}
	}()
	var current thawList
	for {
		select {
		case list, open := <-lists:
			if !open {
				current.thaw()
				return
			} else if list != nil {
				current = list
			}
		case <-time.After(guardTimeout):
			current.thaw()
		}
	}
}

func (l thawList) thaw() {
	for file, value := range l {
		_ = write(file, value) // Its container may have ended.
	}
}

// guard is a second process, which ends all pauses if this one hangs, is stopped, is frozen or dies.
// It has a cgroup of its own, so that it is not frozen with the agent's container.
type guard struct {
	tree *Tree
	// cmd is nil while no guard runs.
	cmd  *exec.Cmd
	pipe *os.File
	list thawList
	// sent is set once the running guard has the list.
	sent bool
}

// watch replaces the freezers that the guard thaws, from the next heartbeat on.
func (g *guard) watch(freezers map[freezer]bool) {
	g.list, g.sent = thawList{}, false
	for f := range freezers {
		g.list[f.file] = f.thawed
	}
}

// heartbeat starts a guard if none listens. After an error nothing may be frozen.
func (g *guard) heartbeat() error {
	if g.cmd != nil && g.send() == nil {
		return nil
	}
	g.stop()
	if err := g.start(); err != nil {
		g.stop()
		return fmt.Errorf("starting %s: %w", guardName, err)
	}
	return nil
}

func (g *guard) send() error {
	var news thawList
	if !g.sent {
		news, g.sent = g.list, true
	}
	return errors.Join(g.pipe.SetWriteDeadline(time.Now().Add(guardTimeout)), json.NewEncoder(g.pipe).Encode(news))
}

func (g *guard) dir() string { return filepath.Join(g.tree.freezer.dir, guardName) }

func (g *guard) start() error {
	if err := os.Mkdir(g.dir(), 0o755); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	stdin, pipe, err := os.Pipe()
	if err != nil {
		return err
	}
	defer stdin.Close()
	// In a session of its own it gets no signal that is meant for the agent's process group.
	cmd := &exec.Cmd{Path: "/proc/self/exe", Args: []string{guardName}, Stdin: stdin, SysProcAttr: &syscall.SysProcAttr{Setsid: true}}
	if err := cmd.Start(); err != nil {
		return errors.Join(err, pipe.Close())
	}
	g.cmd, g.pipe, g.sent = cmd, pipe, false
	if err := move(cmd.Process.Pid, g.dir()); err != nil {
		return err
	}
	return g.send()
}

func (g *guard) stop() {
	if g.cmd != nil {
		_, _, _ = g.cmd.Process.Kill(), g.cmd.Wait(), g.pipe.Close()
		_ = os.Remove(g.dir()) // Fails, as it should, if another program's guard is inside.
		g.cmd = nil
	}
}
