package node

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/prometheus/procfs"
	corev1 "k8s.io/api/core/v1"

	"github.com/gpuslice/gpuslice/e2e/internal/driver"
	"github.com/gpuslice/gpuslice/e2e/internal/harness"
	"github.com/gpuslice/gpuslice/e2e/internal/observe"
)

// freezer is a cgroup's control file, and the values that it takes.
type freezer struct{ file, frozen, thawed string }

// freezersNamed returns the node's cgroups of that name that can be frozen.
func freezersNamed(name string) (found []freezer) {
	_ = filepath.WalkDir(harness.Cluster.HostPath("/sys/fs/cgroup"), func(dir string, entry fs.DirEntry, err error) error {
		if err != nil || entry.Name() != name {
			return nil
		}
		for _, f := range []freezer{{filepath.Join(dir, "freezer.state"), "FROZEN\n", "THAWED\n"}, {filepath.Join(dir, "cgroup.freeze"), "1\n", "0\n"}} {
			if _, err := os.Stat(f.file); err == nil {
				found = append(found, f)
			}
		}
		return nil
	})
	return found
}

func (f freezer) isFrozen() bool {
	state, _ := os.ReadFile(f.file)
	return string(state) == f.frozen
}

// pauses returns the cgroups in which the agent pauses processes.
func pauses() []freezer { return freezersNamed("gpuslice-pause") }

// haltInPause calls halt at a moment when a process is paused.
func haltInPause(t *testing.T, halt, resume func()) {
	t.Helper()
	harness.Eventually(t, "the agent to be caught in a pause", func(context.Context) error {
		all := pauses()
		if halt(); slices.ContainsFunc(all, freezer.isFrozen) {
			return nil
		}
		resume()
		return errors.New("it was between two")
	})
}

func containerFreezer(t *testing.T, process procfs.Proc) freezer {
	t.Helper()
	cgroups, err := process.Cgroups()
	harness.Must(t, err)
	// On cgroup v2 there is only one.
	i := max(slices.IndexFunc(cgroups, func(c procfs.Cgroup) bool { return slices.Contains(c.Controllers, "freezer") }), 0)
	found := freezersNamed(filepath.Base(cgroups[i].Path))
	if len(found) == 0 {
		t.Fatalf("found no freezer for %v", cgroups)
	}
	return found[0]
}

func testHaltedInPause(t *testing.T, steady *corev1.Pod) {
	neighbour := busyPod("steady", steady.Namespace, "neighbour", "0.9", "100")
	startAll(t, neighbour)
	expectToldOnce(t, steady, "its compute share of 10%")
	agent := observe.Agent(t)
	container := containerFreezer(t, agent)
	write := func(state string) func() {
		return func() { harness.Must(t, os.WriteFile(container.file, []byte(state), 0)) }
	}
	send := func(name string) func() { return func() { signal(t, agent.PID, name) } }

	for how, control := range map[string]struct{ halt, resume func() }{
		"stopped": {send("STOP"), send("CONT")},
		"frozen":  {write(container.frozen), write(container.thawed)},
	} {
		haltInPause(t, control.halt, control.resume)
		halted := time.Now()
		harness.AwaitProcess(t, steady, func(p driver.Process) bool { return !p.Paused && !slices.ContainsFunc(pauses(), freezer.isFrozen) })
		took := time.Since(halted)
		// The kubelet would restart the agent after a minute or more, and that thaws too.
		if t.Logf("with the agent %s, the pause ended after %v", how, took); took > 30*time.Second {
			t.Error("that is too late to be the guard's doing")
		}
		control.resume()
	}

	// With the neighbour gone, the next agent has no reason of its own to touch the freezer cgroup.
	haltInPause(t, send("STOP"), send("CONT"))
	signal(t, harness.AwaitProcess(t, neighbour, holding(1024)).PID, "KILL")
	signal(t, agent.PID, "KILL")
	harness.Eventually(t, "the freezer cgroup to go", func(context.Context) error {
		if left := pauses(); len(left) > 0 {
			return fmt.Errorf("there is %v", left)
		}
		return nil
	})
	harness.AwaitProcess(t, steady, func(p driver.Process) bool { return !p.Paused })

	// The next agent pauses the pod too, and does not tell it again.
	awaitPublishing(t)
	second := busyPod("steady", steady.Namespace, "second-neighbour", "0.9", "100")
	startAll(t, second)
	defer remove(t, second)
	harness.AwaitProcess(t, steady, func(p driver.Process) bool { return p.Paused })
	awaitSamples(t, "steady", 2)
	expectToldOnce(t, steady, "its compute share of 10%")
}
