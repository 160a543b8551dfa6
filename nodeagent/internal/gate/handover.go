package gate

import (
	"errors"
	"os"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// handOverTimeout is how long the runtime may stay silent on a connection.
var handOverTimeout = unix.Timeval{Sec: 60}

// accept takes the runtime's connections: one for the container's first process, and one for each exec.
// Neither they nor the listeners are closed on exec, so that the standby inherits them.
func (g *gate) accept() {
	for {
		fd, _, err := unix.Accept(socketFD)
		if err != nil {
			time.Sleep(10 * time.Millisecond)
			continue
		}
		g.hold()
		go g.receive(fd)
	}
}

// receive takes the listener from a connection. The container's state, which comes with it, is not needed.
func (g *gate) receive(connection int) {
	defer g.release()
	defer unix.Close(connection)
	_ = unix.SetsockoptTimeval(connection, unix.SOL_SOCKET, unix.SO_RCVTIMEO, &handOverTimeout)
	state, control := make([]byte, 4096), make([]byte, unix.CmsgSpace(4))
	for {
		n, controlSize, _, _, err := unix.Recvmsg(connection, state, control, 0)
		if errors.Is(err, unix.EINTR) {
			continue
		}
		if err != nil || n == 0 {
			return
		}
		messages, _ := unix.ParseSocketControlMessage(control[:controlSize])
		for _, message := range messages {
			fds, _ := unix.ParseUnixRights(&message)
			for _, fd := range fds {
				g.attach(newListener(fd))
			}
		}
	}
}

func (g *gate) attach(l *listener) {
	g.hold()
	g.report(func(s *Status) { s.Attached = true })
	go g.serve(l)
}

// inherit sorts the descriptors that the gate's last process had open, and closes those that its NVML left.
func inherit() (listeners map[int]*listener, connections []int) {
	listeners = map[int]*listener{}
	files, _ := os.ReadDir("/proc/self/fd")
	for _, file := range files {
		fd, _ := strconv.Atoi(file.Name())
		flags, err := unix.FcntlInt(uintptr(fd), unix.F_GETFD, 0)
		target, _ := os.Readlink("/proc/self/fd/" + file.Name())
		switch {
		case fd <= journalFD, err != nil, flags&unix.FD_CLOEXEC != 0, strings.HasPrefix(target, "/memfd:"):
		case target == "anon_inode:seccomp notify":
			listeners[fd] = newListener(fd)
		case socketName(fd) == socketName(socketFD):
			connections = append(connections, fd)
		default:
			_ = unix.Close(fd)
		}
	}
	return listeners, connections
}

func socketName(fd int) string {
	address, _ := unix.Getsockname(fd)
	if named, is := address.(*unix.SockaddrUnix); is {
		return named.Name
	}
	return ""
}

// resume answers the calls that the gate's last process left open, and serves its listeners.
func (g *gate) resume(listeners map[int]*listener) {
	for i := range g.journal.entries {
		e := &g.journal.entries[i]
		switch l := listeners[int(e.listener)]; {
		case l == nil:
			g.journal.release(e)
		case e.resumed:
			// Two processes have died over this call, so it may be the cause.
			l.letThrough(e.id)
			g.journal.release(e)
		default:
			e.resumed = true
			go g.handle(l, e)
		}
	}
	for _, l := range listeners {
		g.attach(l)
	}
}
