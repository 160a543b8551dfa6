package gate

import (
	"os"
	"sync/atomic"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// slowCall is how long one call may hold up the others of its listener.
const slowCall = 2 * time.Millisecond

// listener is the kernel's end of one seccomp filter.
type listener struct {
	fd int
	// file keeps the descriptor's number from being reused while a call is still being answered.
	file *os.File
	raw  syscall.RawConn
}

// response is the kernel's seccomp_notif_resp.
type response struct {
	id    uint64
	value int64
	errno int32
	flags uint32
}

func newListener(fd int) *listener {
	// From Linux 6.6 this runs caller and gate in turn on one core, which is much quicker.
	_ = unix.IoctlSetInt(fd, unix.SECCOMP_IOCTL_NOTIF_SET_FLAGS, unix.SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP)
	l := &listener{fd: fd, file: os.NewFile(uintptr(fd), "listener")}
	l.raw, _ = l.file.SyscallConn()
	return l
}

// serve answers calls until the listener ends. It answers each itself, which saves waking another thread.
// If one takes long, another goroutine takes over the listener.
func (g *gate) serve(l *listener) {
	// Setting a timer wakes a thread too, so the calls of a burst share one. It relieves whichever is then in hand.
	var answering, timed atomic.Bool
	relief := time.AfterFunc(time.Hour, func() {
		if timed.Store(false); answering.Swap(false) {
			g.serve(l)
		}
	})
	relief.Stop()
	for l.await() {
		e := g.journal.take(l.fd)
		if !l.ioctl(unix.SECCOMP_IOCTL_NOTIF_RECV, unsafe.Pointer(&e.notification)) {
			g.journal.release(e) // A signal has taken the call back.
			continue
		}
		if answering.Store(true); !timed.Swap(true) {
			relief.Reset(slowCall)
		}
		g.handle(l, e)
		if !answering.Swap(false) {
			return
		}
	}
	_ = l.file.Close()
	g.release()
}

// await waits for a call. It returns false if none can come any more.
func (l *listener) await() bool {
	for {
		polled := [1]unix.PollFd{{Fd: int32(l.fd), Events: unix.POLLIN}}
		_, _ = unix.Poll(polled[:], -1)
		if events := polled[0].Revents; events&(unix.POLLIN|unix.POLLHUP|unix.POLLNVAL) != 0 {
			return events&unix.POLLIN != 0
		}
	}
}

// waiting reports whether a call still waits for its answer. If so, its thread id has named one thread all along.
func (l *listener) waiting(id uint64) bool {
	return l.ioctl(unix.SECCOMP_IOCTL_NOTIF_ID_VALID, unsafe.Pointer(&id))
}

// letThrough passes a call on to the driver, and reports whether it was still waiting.
func (l *listener) letThrough(id uint64) bool {
	return l.ioctl(unix.SECCOMP_IOCTL_NOTIF_SEND, unsafe.Pointer(&response{id: id, flags: unix.SECCOMP_USER_NOTIF_FLAG_CONTINUE}))
}

// finish makes a call return 0 without reaching the driver, and reports whether it was still waiting.
func (l *listener) finish(id uint64) bool {
	return l.ioctl(unix.SECCOMP_IOCTL_NOTIF_SEND, unsafe.Pointer(&response{id: id}))
}

func (l *listener) ioctl(request uintptr, argument unsafe.Pointer) (succeeded bool) {
	_ = l.raw.Control(func(fd uintptr) { succeeded = ioctl(int(fd), request, argument) })
	return succeeded
}

func ioctl(fd int, request uintptr, argument unsafe.Pointer) bool {
	for {
		if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), request, uintptr(argument)); errno != unix.EINTR {
			return errno == 0
		}
	}
}
