package launcher

import (
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpuslice/gpuslice/nodeagent/internal/gate"
)

func TestAPollShowsANewStatusAtOnceAndADeathSoon(t *testing.T) {
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	l := New(Config{Dir: t.TempDir()})
	folder, poller, now := l.folder("a"), l.NewPoller(), time.Now()
	check(os.Mkdir(string(folder), 0o700))
	journal, err := os.Create(folder.Journal())
	check(err)
	check(unix.Flock(int(journal.Fd()), unix.LOCK_EX))
	check(folder.Status().Write(gate.Status{Attached: true}))
	check(os.Chtimes(string(folder), now, now.Add(-time.Hour)))
	poller.Poll(now)

	check(folder.Status().Write(gate.Status{Attached: true, Unchecked: 1}))
	now = time.Now().Add(time.Second)
	if got := poller.Poll(now)["a"]; got.Unchecked != 1 || got.Err != "" {
		t.Errorf("after a new status, got %+v", got)
	}
	check(unix.Flock(int(journal.Fd()), unix.LOCK_UN))
	check(journal.Close())
	if got := poller.Poll(now.Add(maxAge))["a"]; got.Err == "" {
		t.Errorf("after the gate's death, got %+v", got)
	}
	check(os.RemoveAll(string(folder)))
	if got := poller.Poll(now.Add(maxAge)); len(got) > 0 {
		t.Errorf("with no folder, got %+v", got)
	}
}
