package gate

/*
#define _GNU_SOURCE
#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

// The child is a copy of one thread of a Go program, so it makes system calls and nothing else.
static long fork_standby(char **argv) {
	sigset_t all, before, orphaned;
	sigfillset(&all);
	sigemptyset(&orphaned);
	sigaddset(&orphaned, SIGUSR1);
	pid_t parent = getpid();

	pthread_sigmask(SIG_SETMASK, &all, &before);
	long pid = syscall(SYS_clone, CLONE_FILES | SIGCHLD, 0, 0, 0, 0);
	if (pid != 0) {
		pthread_sigmask(SIG_SETMASK, &before, 0);
		return pid;
	}
	prctl(PR_SET_NAME, "gpuslice-spare");
	prctl(PR_SET_PDEATHSIG, SIGUSR1);
	siginfo_t info = {0};
	while (getppid() == parent && info.si_pid != parent)
		sigwaitinfo(&orphaned, &info);
	// Wait for the parent's other threads to end, but not for one that is stuck in the driver.
	for (int waited = 0; waited < 5 || (waited < 1000 && getppid() == parent); waited++)
		usleep(1000);
	prctl(PR_SET_PDEATHSIG, 0);

	// Ignoring a signal discards it if it is pending. The next program sets its own handlers.
	for (int number = 1; number < 32; number++) {
		signal(number, SIG_IGN);
		signal(number, SIG_DFL);
	}
	pthread_sigmask(SIG_SETMASK, &before, 0);
	for (;; usleep(100000))
		execve("/proc/self/exe", argv, environ);
}
*/
import "C"

import (
	"errors"
	"log"
	"os"
	"runtime"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// commandLine is how this process was started. os.Args lacks the part that was meant for the dynamic loader.
var commandLine = sync.OnceValues(func() ([]*C.char, error) {
	text, err := os.ReadFile("/proc/self/cmdline")
	var argv []*C.char
	for argument := range strings.SplitSeq(strings.TrimSuffix(string(text), "\x00"), "\x00") {
		argv = append(argv, C.CString(argument))
	}
	return append(argv, nil), err
})

// forkStandby starts a process that sleeps until the calling thread ends, and then runs this program again.
// The two share one table of descriptors. So whenever the gate dies, no listener or connection is closed.
func forkStandby() (int, error) {
	argv, err := commandLine()
	if err != nil {
		return 0, err
	}
	runtime.LockOSThread()
	pid, err := C.fork_standby(&argv[0])
	if pid < 0 {
		return 0, err
	}
	return int(pid), nil
}

type standby struct {
	// mu is held while pid is not the standby's.
	mu  sync.Mutex
	pid int
}

// keepStandby returns once the gate has a standby, and replaces it whenever it dies.
func keepStandby() *standby {
	s, ready := &standby{}, make(chan struct{})
	announce := sync.OnceFunc(func() { close(ready) })
	s.mu.Lock()
	go func() {
		for {
			var err error
			s.pid, err = forkStandby()
			s.mu.Unlock()
			announce()
			if err != nil {
				log.Printf("starting a standby: %v", err)
				time.Sleep(time.Second)
			}
			// The pid stays the standby's until it is reaped, which is done under the lock.
			for err == nil && errors.Is(unix.Waitid(unix.P_PID, s.pid, nil, unix.WEXITED|unix.WNOWAIT, nil), unix.EINTR) {
				continue
			}
			s.mu.Lock()
			s.reap()
		}
	}()
	<-ready
	return s
}

// stop ends the standby for good.
func (s *standby) stop() {
	s.mu.Lock()
	s.reap()
}

func (s *standby) reap() {
	if s.pid > 0 {
		_ = unix.Kill(s.pid, unix.SIGKILL)
		_, _ = unix.Wait4(s.pid, nil, 0, nil)
	}
}
