package launcher

import (
	"bufio"
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"
	"unsafe"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/gpuslice/gpuslice/nodeagent/internal/gate"
)

// These tests run real gates under real filters, with the test program as the gate and as the workload.
// There is no NVML, so a gate refuses only what is larger than the whole limit. The driver is a plain
// file, which answers a call that reaches it with ENOTTY.

const (
	workloadVariable = "GATE_TEST_DEVICE"
	mebibyte         = 1 << 20

	reachedDriver, noMemory = "reached the driver", "status 0x51"
)

func TestMain(m *testing.M) {
	gate.MainIfAsked()
	if device := os.Getenv(workloadVariable); device != "" {
		work(device)
		return
	}
	m.Run()
}

// work obeys lines of a count and a size in MiB. It makes that many allocations, and prints each distinct outcome.
func work(device string) {
	file, err := os.Open(device)
	if err != nil {
		panic(err)
	}
	for {
		var count, size uint64
		if _, err := fmt.Scanln(&count, &size); err != nil {
			return
		}
		var outcomes []string
		for range count {
			if outcome := allocate(file, size*mebibyte); !slices.Contains(outcomes, outcome) {
				outcomes = append(outcomes, outcome)
			}
		}
		fmt.Println(strings.Join(outcomes, ", "))
	}
}

func allocate(device *os.File, bytes uint64) string {
	params, argument := make([]byte, 128), make([]byte, 48)
	var pinned runtime.Pinner
	pinned.Pin(&params[0])
	defer pinned.Unpin()
	binary.LittleEndian.PutUint64(params[64:], bytes)
	binary.LittleEndian.PutUint32(argument[12:], 0x40)
	binary.LittleEndian.PutUint64(argument[16:], uint64(uintptr(unsafe.Pointer(&params[0]))))
	switch _, _, errno := unix.Syscall(unix.SYS_IOCTL, device.Fd(), 0xc030462b, uintptr(unsafe.Pointer(&argument[0]))); errno {
	case 0:
		return fmt.Sprintf("status %#x", binary.LittleEndian.Uint32(argument[40:]))
	case unix.ENOTTY:
		return reachedDriver
	default:
		return errno.Error()
	}
}

type fixture struct {
	*Launcher
	t      *testing.T
	id     string
	device string
}

// newFixture starts a gate with a limit of 100 MiB.
func newFixture(t *testing.T) *fixture {
	t.Parallel()
	if err := Supported(); err != nil || os.Getuid() != 0 {
		t.Skipf("a gate needs root and a recent kernel (%v)", err)
	}
	dir := shortTempDir(t)
	f := &fixture{t: t, id: filepath.Base(dir), device: filepath.Join(dir, "dev/nvidiactl")}
	must(t, os.Mkdir(filepath.Dir(f.device), 0o755))
	must(t, os.WriteFile(f.device, nil, 0o644))
	f.Launcher = New(Config{Program: "/proc/self/exe", DriverRoot: dir, Dir: dir})
	must(t, f.Start(t.Context(), Container{ID: f.id, PodUID: "uid", Name: "main"}, limitOf(100)))
	return f
}

// shortTempDir leaves room for a socket's path.
func shortTempDir(t *testing.T) string {
	dir, err := os.MkdirTemp("", "gate")
	must(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	return dir
}

func limitOf(miB uint64) []gate.Limit { return []gate.Limit{{UUID: "GPU-0", Bytes: miB * mebibyte}} }

type workload struct {
	t   *testing.T
	cmd *exec.Cmd
	in  io.WriteCloser
	out *bufio.Reader
}

func (f *fixture) command(device string) *workload {
	ctx, cancel := context.WithTimeout(f.t.Context(), time.Minute)
	w := &workload{t: f.t, cmd: exec.CommandContext(ctx, "/proc/self/exe")}
	f.t.Cleanup(func() { cancel(); _ = w.cmd.Wait() })
	w.cmd.Env, w.cmd.Stderr = []string{workloadVariable + "=" + device}, os.Stderr
	w.in, _ = w.cmd.StdinPipe()
	out, _ := w.cmd.StdoutPipe()
	w.out = bufio.NewReader(out)
	return w
}

// join starts a workload under the gate, with a listener of its own, as an exec has.
func (f *fixture) join() *workload {
	w := f.command(f.device)
	must(f.t, f.exec(f.id, w.cmd))
	return w
}

func (w *workload) begin(count, miB int) { fmt.Fprintln(w.in, count, miB) }

func (w *workload) outcome() string {
	line, _ := w.out.ReadString('\n')
	return strings.TrimSpace(line)
}

func (w *workload) expect(miB int, want string) {
	w.t.Helper()
	w.begin(1, miB)
	if got := w.outcome(); got != want {
		w.t.Fatalf("allocating %d MiB: got %q, want %q", miB, got, want)
	}
}

func (w *workload) end() {
	must(w.t, w.in.Close())
	must(w.t, w.cmd.Wait())
}

func (f *fixture) status() gate.Status {
	status, _ := f.Status(f.id)
	return status
}

// processes returns the pids of the gate and its standby.
func (f *fixture) processes() (pids []int) {
	all, _ := procfs.AllProcs()
	for _, p := range all {
		if args, _ := p.CmdLine(); len(args) > 0 && args[0] == gate.Name && args[len(args)-1] == f.id {
			pids = append(pids, p.PID)
		}
	}
	return pids
}

// standby waits until the gate has a standby other than old.
func (f *fixture) standby(old int) (pid int) {
	f.eventually("a standby", func() bool {
		pids := slices.DeleteFunc(f.processes(), func(pid int) bool { return pid == f.status().PID || pid == old })
		if len(pids) == 1 {
			pid = pids[0]
		}
		return len(pids) == 1
	})
	return pid
}

func (f *fixture) kill(signal unix.Signal) {
	old := f.status().PID
	must(f.t, unix.Kill(old, signal))
	f.eventually("another gate", func() bool { return f.status().PID != old })
}

func (f *fixture) expectNothingLeft() {
	f.t.Helper()
	f.eventually("the gate to go", func() bool { return len(f.processes()) == 0 && !exists(string(f.folder(f.id))) })
}

func (f *fixture) eventually(what string, condition func() bool) {
	f.t.Helper()
	err := wait.PollUntilContextTimeout(f.t.Context(), 5*time.Millisecond, time.Minute, true, func(context.Context) (bool, error) { return condition(), nil })
	if err != nil {
		output, _ := os.ReadFile(f.folder(f.id).Log())
		f.t.Fatalf("waiting for %s: %v; its status is %+v and its log %q", what, err, f.status(), output)
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
