package gate

import (
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gpuslice/gpuslice/nodeagent/internal/cgroup"
	"github.com/gpuslice/gpuslice/nodeagent/internal/gate/call"
)

const (
	// The numbers of /dev/nvidiactl.
	controlMajor, controlMinor = 195, 255
	// userTicks of user time, at 10 ms each, show that a thread has left the kernel. Fewer can be rounding.
	userTicks = 5
)

// caller is the thread that made a call. It can die at any time, and its id can then name another process.
// So whatever acts on it first takes a handle, then checks that the call still waits, and uses only that handle.
type caller struct {
	listener *listener
	notification
}

// Read needs no handle: what it reads is used only after such a check.
func (c *caller) Read(address uint64, into []byte) bool {
	if len(into) == 0 {
		return true
	}
	local := unix.Iovec{Base: &into[0]}
	local.SetLen(len(into))
	n, err := unix.ProcessVMReadv(int(c.tid), []unix.Iovec{local}, []unix.RemoteIovec{{Base: uintptr(address), Len: len(into)}}, 0)
	return err == nil && n == len(into)
}

// reply answers the call in the driver's place, and reports whether the caller got the answer.
func (c *caller) reply(writes []call.Write) bool {
	memory, err := unix.Open(c.proc("mem"), unix.O_WRONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer unix.Close(memory)
	if !c.listener.waiting(c.id) {
		return false
	}
	for _, w := range writes {
		if n, err := unix.Pwrite(memory, w.Bytes, int64(w.Address)); err != nil || n < len(w.Bytes) {
			return false
		}
	}
	return c.listener.finish(c.id)
}

func (c *caller) proc(file string) string { return fmt.Sprintf("/proc/%d/task/%[1]d/%s", c.tid, file) }

// peers returns a test for the processes whose memory counts with the caller's.
func (c *caller) peers(containerID string) func(pid int) bool {
	if containerID != "" {
		return func(pid int) bool { return cgroup.InContainer(pid, containerID) }
	}
	session, _ := unix.Getsid(int(c.tid))
	return func(pid int) bool {
		other, err := unix.Getsid(pid)
		return err == nil && other == session
	}
}

// underWay returns a test that is false once the thread has returned from this call.
func (c *caller) underWay() func() bool {
	inCall := fmt.Sprintf("%d %#x %#x %#x ", c.number, c.args[0], c.args[1], c.args[2])
	firstSeen := -1
	return func() bool {
		text, _ := os.ReadFile(c.proc("syscall"))
		if string(text) != "running\n" {
			return strings.HasPrefix(string(text), inCall)
		}
		// The kernel does not tell where a thread is while it runs, and CUDA's threads spin.
		ticks := c.userTime()
		if firstSeen < 0 {
			firstSeen = ticks
		}
		return ticks < firstSeen+userTicks
	}
}

func (c *caller) userTime() (ticks int) {
	const utime = 11 // counted from the field after the name
	text, _ := os.ReadFile(c.proc("stat"))
	if fields := strings.Fields(string(text[strings.LastIndexByte(string(text), ')')+1:])); len(fields) > utime {
		ticks, _ = strconv.Atoi(fields[utime])
	}
	return ticks
}

// driverFile is a copy of a caller's descriptor. While it is open, the driver keeps the memory of a caller that has died.
type driverFile struct{ fd int }

// borrowDriver copies the call's descriptor, if it is the driver's. Framebuffers use the same requests.
func (c *caller) borrowDriver(driverRoot string) (*driverFile, bool) {
	status, _ := os.ReadFile(c.proc("status"))
	_, line, _ := strings.Cut(string(status), "\nTgid:\t")
	line, _, _ = strings.Cut(line, "\n")
	pid, _ := strconv.Atoi(line)
	process, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		return nil, false
	}
	defer unix.Close(process)
	if !c.listener.waiting(c.id) {
		return nil, false
	}
	fd, err := unix.PidfdGetfd(process, int(int32(c.args[0])), 0)
	if err != nil {
		return nil, false
	}
	file := &driverFile{fd}
	if !file.isControlDevice(driverRoot) {
		file.close()
		return nil, false
	}
	return file, true
}

// isControlDevice asks for cached attributes only, since the file may be on a file system that the workload serves.
func (f *driverFile) isControlDevice(driverRoot string) bool {
	const fields = unix.STATX_TYPE | unix.STATX_INO
	var file, device unix.Statx_t
	if unix.Statx(f.fd, "", unix.AT_EMPTY_PATH|unix.AT_STATX_DONT_SYNC, fields, &file) != nil {
		return false
	}
	if file.Mode&unix.S_IFMT == unix.S_IFCHR && file.Rdev_major == controlMajor && file.Rdev_minor == controlMinor {
		return true
	}
	return unix.Statx(unix.AT_FDCWD, filepath.Join(driverRoot, "dev/nvidiactl"), unix.AT_STATX_DONT_SYNC, fields, &device) == nil &&
		file.Ino == device.Ino && file.Dev_major == device.Dev_major && file.Dev_minor == device.Dev_minor
}

func (f *driverFile) Ioctl(request uint32, argument *call.Buffer) bool {
	var pinned runtime.Pinner
	defer pinned.Unpin()
	for b := argument; b.Next != nil; b = b.Next {
		next := &b.Next.Bytes[0]
		pinned.Pin(next)
		binary.LittleEndian.PutUint64(b.Bytes[b.PointerAt:], uint64(uintptr(unsafe.Pointer(next))))
	}
	return ioctl(f.fd, uintptr(request), unsafe.Pointer(&argument.Bytes[0]))
}

// close may be called twice.
func (f *driverFile) close() {
	if f.fd >= 0 {
		_ = unix.Close(f.fd)
		f.fd = -1
	}
}
