package cgroup

import (
	"errors"
	"os"
	"path/filepath"
	"testing"
)

func TestAContainersFirstProcessIsFoundWithoutItsPID(t *testing.T) {
	onEachVersion(t, func(c container) {
		// crun keeps the processes in this child.
		child := filepath.Join(c.dir, "container")
		must(c.T, os.Mkdir(child, 0o755))
		c.Cleanup(func() { c.await("the removal of "+child, func() bool { return os.Remove(child) == nil }) })
		if _, err := c.tree.FindFirst(containerID, 0); !errors.Is(err, ErrGone) {
			c.Errorf("in an empty container: got %v", err)
		}
		first, _ := c.start()
		must(c.T, move(first.PID, child))
		c.start()

		got, err := c.tree.FindFirst(containerID, 0)
		must(c.T, err)
		defer got.Close()
		if got.PID != first.PID {
			c.Errorf("got process %d, want %d", got.PID, first.PID)
		}
		for _, pid := range []int{0, first.PID} {
			if _, err := c.tree.FindFirst(fillIn("OTHER"), pid); !errors.Is(err, ErrGone) {
				c.Errorf("in another container, with the pid %d: got %v", pid, err)
			}
		}
	})
}
