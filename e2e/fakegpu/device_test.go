package main

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"github.com/gpuslice/gpuslice/e2e/internal/driver"
)

// The figures are what a C compiler makes of the headers of NVIDIA's open kernel modules, release 595.45.04.
func TestTheCallsAreLaidOutAsNVIDIAs(t *testing.T) {
	var (
		long    driver.AllocArgs
		short   driver.ShortAllocArgs
		memory  driver.MemoryParams
		heap    driver.HeapArgs
		command driver.ControlArgs
	)
	expect(t, "NVOS64", [3]uintptr{unsafe.Sizeof(long), unsafe.Offsetof(long.Params), unsafe.Offsetof(long.Status)}, [3]uintptr{48, 16, 40})
	expect(t, "NVOS21", [2]uintptr{unsafe.Sizeof(short), unsafe.Offsetof(short.Status)}, [2]uintptr{32, 28})
	expect(t, "NVOS54", [2]uintptr{unsafe.Sizeof(command), unsafe.Offsetof(command.Status)}, [2]uintptr{32, 28})
	expect(t, "memory", [3]uintptr{unsafe.Sizeof(memory), unsafe.Offsetof(memory.Attr), unsafe.Offsetof(memory.Size)}, [3]uintptr{128, 24, 64})
	expect(t, "NVOS32", [5]uintptr{unsafe.Sizeof(heap), unsafe.Offsetof(heap.Status), unsafe.Offsetof(heap.Flags), unsafe.Offsetof(heap.Attr), unsafe.Offsetof(heap.Size)},
		[5]uintptr{184, 20, 52, 56, 88})
	expect(t, "parameters", [4]uintptr{unsafe.Sizeof(driver.DeviceParams{}), unsafe.Sizeof(driver.UUIDParams{}), unsafe.Sizeof(driver.SizesParams{}), unsafe.Sizeof(driver.SizesV1Params{})},
		[4]uintptr{56, 268, 1028, 16})
}

// startWithControlDevice runs a daemon in a mount namespace of its own, and returns its root as seen from here.
func startWithControlDevice(t *testing.T) (string, *driver.Client) {
	t.Helper()
	if os.Getuid() != 0 {
		t.Skip("mounting the control device needs root")
	}
	dir := t.TempDir()
	daemon := exec.Command("/proc/self/exe", "serve", "--root", dir, "--control-device")
	daemon.Stderr, daemon.SysProcAttr = os.Stderr, &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS, Pdeathsig: syscall.SIGKILL}
	check(t, daemon.Start())
	t.Cleanup(func() { _, _ = daemon.Process.Kill(), daemon.Wait() })
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(20 * time.Millisecond) {
		if client, err := driver.Dial(dir); err == nil {
			return fmt.Sprintf("/proc/%d/root%s", daemon.Process.Pid, dir), client
		} else if time.Now().After(deadline) {
			t.Fatal(err)
		}
	}
}

func TestTheControlDevice(t *testing.T) {
	dir, client := startWithControlDevice(t)
	second := driver.T4(1).UUID
	check(t, client.UpdateCard(second, func(c *driver.Card) { c.UnseenMiB = 6 }))
	awaitIdle := func(t *testing.T) {
		t.Helper()
		for deadline := time.Now().Add(time.Minute); ; time.Sleep(10 * time.Millisecond) {
			state, err := client.State()
			check(t, err)
			if state.Cards[1].UsedBytes == 0 {
				return
			}
			expect(t, "memory is still held", time.Now().After(deadline), false)
		}
	}

	for _, call := range driver.Calls {
		t.Run("memory is taken, refused and freed by "+string(call), func(t *testing.T) {
			awaitIdle(t)
			card, err := driver.Open(driver.CardSocket(dir, second))
			check(t, err)
			defer card.Close()
			card.Call = call
			sizes := func() [2]uint64 {
				total, free, err := card.Sizes()
				check(t, err)
				return [2]uint64{total / driver.MiB, free / driver.MiB}
			}
			block, err := card.Allocate(1000 * driver.MiB)
			check(t, err)
			expect(t, "sizes", sizes(), [2]uint64{14910, 14910 - 1000 - 6})
			_, err = card.Allocate(14000 * driver.MiB)
			expect(t, "refused", errors.Is(err, driver.ErrNoMemory), true)
			check(t, card.Free(block))
			expect(t, "sizes once freed", sizes(), [2]uint64{14910, 14910 - 6})
		})
	}

	for args, want := range map[string]string{
		"--cache 10Gi --memory 8Gi --info":                   "free 6712 MiB",
		"--threads 2 --processes 2 --memory 1Gi --call heap": "holding 1024 MiB",
		"--loop --memory 20Gi --keep-going --every 1ms":      "loop: 0 allocations",
	} {
		t.Run("gpuload "+args, func(t *testing.T) {
			awaitIdle(t)
			flags := append(strings.Fields(args), "--for", "300ms", "--socket", driver.CardSocket(dir, second))
			output, err := exec.Command(filepath.Join(root, "gpuload"), flags...).CombinedOutput()
			if err != nil || !strings.Contains(string(output), want) {
				t.Errorf("want %q; got %v:\n%s", want, err, output)
			}
		})
	}
}
