package main

import (
	"syscall"
	"testing"
	"time"

	"github.com/gpuslice/gpuslice/e2e/internal/driver"
)

func TestQueuedWorkRunsThroughAPauseAndNoMore(t *testing.T) {
	const ahead = time.Second
	firstCard(t)
	load := startLoad(t, "--busy", "100", "--ahead", ahead.String())
	running := func(c driver.CardState) bool {
		return len(c.Running) == 1 && c.Running[0].Busy > 0 && !c.Running[0].Paused
	}
	// The second round shows that the queue fills again.
	for range 2 {
		before := eventually(t, "the load to run", running).Running[0].Busy
		check(t, load.Signal(syscall.SIGSTOP))
		paused := eventually(t, "the pause", func(c driver.CardState) bool { return c.Running[0].Paused }).Running[0].Busy
		eventually(t, "the queue to run", func(c driver.CardState) bool { return c.Running[0].Busy >= before+ahead })
		time.Sleep(ahead / 2)
		if after := eventually(t, "the card", func(driver.CardState) bool { return true }).Running[0].Busy; after > paused+ahead {
			t.Fatalf("%v ran during the pause, want at most %v", after-paused, ahead)
		}
		check(t, load.Signal(syscall.SIGCONT))
	}
}
