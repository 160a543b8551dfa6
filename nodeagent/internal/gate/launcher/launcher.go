// Package launcher is the agent's side of the gates: it starts one for a container, changes its limits and reads
// its status. All that it knows of a gate is in the gate's folder, so a later run of the agent carries on.
package launcher

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/version"

	"github.com/gpuslice/gpuslice/nodeagent/internal/gate"
)

const (
	// folderPrefix is read by later releases, so it must not change.
	folderPrefix = gate.Name + "-"
	// nodeRoot is the node's file system, as a process in the node's pid namespace can reach it.
	nodeRoot = "/proc/1/root"
	// attachGrace is how long after its creation a container is expected to have started.
	attachGrace = time.Minute
)

// Config is all that a Launcher needs.
type Config struct {
	// Program is the gate's. By default it lies beside this process's own.
	Program string
	// DriverRoot is where the driver is installed, and Dir where the gates' folders go: by default in /run.
	// Both are paths as the gates see them.
	DriverRoot, Dir string
	// OnNode starts the gates in the namespaces and cgroups of pid 1, so that they outlive this process's container.
	OnNode bool
}

// Launcher is safe for concurrent use.
type Launcher struct {
	config  Config
	program func() (program, error)

	mu sync.Mutex
	// declined holds the containers that should have a gate and have none, by ID.
	declined map[string]gate.Status
}

// Container names the container that a gate is for.
type Container struct{ ID, PodUID, Name string }

// New returns a Launcher. It does nothing until it is used.
func New(config Config) *Launcher {
	self, _ := os.Executable()
	config.Program = cmp.Or(config.Program, filepath.Join(filepath.Dir(self), gate.Name))
	config.Dir, config.DriverRoot = cmp.Or(config.Dir, "/run"), cmp.Or(config.DriverRoot, "/")
	return &Launcher{
		config: config, declined: map[string]gate.Status{},
		program: sync.OnceValues(func() (program, error) { return loadProgram(config.Program) }),
	}
}

// Supported returns why this machine can run no gate, or nil.
func Supported() error {
	var name unix.Utsname
	if err := unix.Uname(&name); err != nil {
		return err
	}
	// Before that, a listener does not tell when its last process has ended.
	release := unix.ByteSliceToString(name.Release[:])
	if v, err := version.ParseGeneric(release); err != nil || v.LessThan(version.MajorMinor(5, 8)) {
		return fmt.Errorf("the gate needs Linux 5.8 or later, and this is %s", release)
	}
	return nil
}

// onNode returns a gate's folder as the gate and the runtime see it, and folder as this process does.
func (l *Launcher) onNode(id string) gate.Folder {
	return gate.Folder(filepath.Join(l.config.Dir, folderPrefix+id))
}

func (l *Launcher) folder(id string) gate.Folder {
	if l.config.OnNode {
		return nodeRoot + l.onNode(id)
	}
	return l.onNode(id)
}

// Socket returns the path at which the runtime finds a container's gate.
func (l *Launcher) Socket(id string) string { return l.onNode(id).Socket() }

// Start starts a gate for a container, which ends with the container. Until ctx ends, it waits to see
// whether the gate fails at once. One that is only slow is no failure: its Socket already takes connections.
func (l *Launcher) Start(ctx context.Context, c Container, limits []gate.Limit) error {
	return l.start(ctx, c.ID, gate.Spec{ContainerID: c.ID, PodUID: c.PodUID, Container: c.Name, Limits: limits})
}

func (l *Launcher) start(ctx context.Context, id string, spec gate.Spec) error {
	folder := l.folder(id)
	if err := os.Mkdir(string(folder), 0o700); err != nil {
		return err
	}
	spec.DriverRoot, spec.OnNode = l.config.DriverRoot, l.config.OnNode
	err := folder.Spec().Write(spec)
	if err == nil {
		err = l.spawn(id, gate.Status{PodUID: spec.PodUID, Container: spec.Container, Started: time.Now()})
	}
	if err == nil {
		err = awaitStart(ctx, folder)
	}
	if err != nil {
		l.Remove(id)
	}
	return err
}

func awaitStart(ctx context.Context, folder gate.Folder) error {
	for {
		if status, _ := folder.Status().Read(); status.PID != 0 {
			return nil
		}
		if !alive(folder) {
			output, _ := os.ReadFile(folder.Log())
			return fmt.Errorf("it ended at once: %.200s", bytes.TrimSpace(output))
		}
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(2 * time.Millisecond):
		}
	}
}

// alive reports whether a gate or its standby runs. They hold the journal's lock between them.
func alive(folder gate.Folder) bool {
	journal, err := os.Open(folder.Journal())
	if err != nil {
		return false
	}
	defer journal.Close()
	return unix.Flock(int(journal.Fd()), unix.LOCK_SH|unix.LOCK_NB) != nil
}

// MoveLimit changes a gate's limit on one card, from its next call on. It does nothing if the container has no gate, or no limit there.
func (l *Launcher) MoveLimit(id, uuid string, bytes uint64) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	spec, err := l.folder(id).Spec().Read()
	for i, limit := range spec.Limits {
		if limit.UUID == uuid && limit.Bytes != 0 && limit.Bytes != bytes {
			spec.Limits[i].Bytes = bytes
			err = l.folder(id).Spec().Write(spec)
		}
	}
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// Decline records why a container has no gate, for Status.
func (l *Launcher) Decline(c Container, why string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.declined[c.ID] = gate.Status{PodUID: c.PodUID, Container: c.Name, Err: why}
}

// Status returns what a container's gate has done, or false if the container has none and was not declined one.
func (l *Launcher) Status(id string) (gate.Status, bool) {
	l.mu.Lock()
	status, found := l.declined[id]
	l.mu.Unlock()
	if found {
		return status, true
	}
	running := alive(l.folder(id))
	status, err := l.folder(id).Status().Read()
	switch {
	case err != nil:
		return gate.Status{}, false
	case !running && !exists(l.folder(id).Journal()): // It is removing its folder.
	case !running:
		status.Err = "its gate and the gate's standby were both killed, so its calls to the driver and each exec fail; delete the pod"
	case !status.Attached && time.Since(status.Started) > attachGrace:
		status.Err = "the container runtime has ignored the gate's seccomp rule"
	}
	return status, true
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

// List returns the ID of each container that may have a Status.
func (l *Launcher) List() []string {
	l.mu.Lock()
	ids := slices.Collect(maps.Keys(l.declined))
	l.mu.Unlock()
	entries, _ := os.ReadDir(filepath.Dir(string(l.folder(""))))
	for _, entry := range entries {
		if id, found := strings.CutPrefix(entry.Name(), folderPrefix); found {
			ids = append(ids, id)
		}
	}
	return ids
}

// Remove forgets a container that has ended or will never start. A gate that has served it ends by itself.
func (l *Launcher) Remove(id string) {
	l.mu.Lock()
	delete(l.declined, id)
	l.mu.Unlock()
	if status, _ := l.folder(id).Status().Read(); !status.Attached || !alive(l.folder(id)) {
		_ = os.RemoveAll(string(l.folder(id)))
	}
}

// RemoveEarlier forgets the containers that c replaces. The runtime tells nobody of a creation that it gives up.
func (l *Launcher) RemoveEarlier(c Container) {
	for _, id := range l.List() {
		if id != c.ID && l.container(id) == (Container{id, c.PodUID, c.Name}) {
			l.Remove(id)
		}
	}
}

func (l *Launcher) container(id string) Container {
	l.mu.Lock()
	status, found := l.declined[id]
	l.mu.Unlock()
	if found {
		return Container{id, status.PodUID, status.Container}
	}
	spec, _ := l.folder(id).Spec().Read()
	return Container{id, spec.PodUID, spec.Container}
}

// Sweep forgets the containers that are not known, unless their gates still run.
func (l *Launcher) Sweep(known func(id string) bool) {
	for _, id := range l.List() {
		// A folder that has no status yet belongs to a gate that is starting.
		info, err := os.Stat(string(l.folder(id)))
		starting := err == nil && time.Since(info.ModTime()) < attachGrace && !exists(string(l.folder(id).Status()))
		if !known(id) && !starting && !alive(l.folder(id)) {
			l.Remove(id)
		}
	}
}
