// Command inspect reports, from inside a container, what its seccomp filter forbids and what calls to the driver cost.
//
//	inspect filter
//	inspect cost
package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gpuslice/gpuslice/e2e/internal/driver"
)

// invalid, as a descriptor, a command or a set of flags, makes a call fail before it does anything.
const invalid = ^uintptr(0)

func main() {
	runtime.LockOSThread()
	switch {
	case slices.Equal(os.Args[1:], []string{"filter"}):
		filter()
	case slices.Equal(os.Args[1:], []string{"cost"}):
		if err := cost(); err != nil {
			log.Fatal(err)
		}
	default:
		log.Fatal("want filter or cost")
	}
}

// filter prints the error of some calls that profiles forbid, and that of every ioctl request at which it changes.
func filter() {
	for _, call := range []struct {
		name   string
		number uintptr
	}{
		{"unshare", unix.SYS_UNSHARE}, {"setns", unix.SYS_SETNS}, {"keyctl", unix.SYS_KEYCTL}, {"clone3", unix.SYS_CLONE3},
		{"getpriority", unix.SYS_GETPRIORITY}, {"io_uring_enter", unix.SYS_IO_URING_ENTER},
	} {
		_, _, errno := unix.Syscall(call.number, invalid, 0, 0)
		fmt.Println(call.name, unix.ErrnoName(errno))
	}
	var last unix.Errno
	for _, direction := range []uintptr{0, 0xc020 << 16} {
		for request := range uintptr(1 << 16) {
			if _, _, errno := unix.Syscall(unix.SYS_IOCTL, invalid, direction|request, 0); errno != last {
				fmt.Printf("ioctl %#x %s\n", direction|request, unix.ErrnoName(errno))
				last = errno
			}
		}
	}
}

// cost prints the median time of each kind of call, in nanoseconds, as JSON.
func cost() error {
	sockets, _ := filepath.Glob(driver.CardSocket(driver.ContainerRoot, "*"))
	if len(sockets) == 0 {
		return errors.New("no card is visible")
	}
	card, openErr := driver.Open(sockets[0])
	device, err := os.Open(driver.ControlDevice(driver.ContainerRoot))
	if err := errors.Join(openErr, err); err != nil {
		return err
	}
	times := map[string][]time.Duration{}
	timed := func(name string, call func()) {
		start := time.Now()
		call()
		times[name] = append(times[name], time.Since(start))
	}
	for range 2000 {
		// The driver answers an unknown command with a status.
		control := driver.ControlArgs{Command: 1}
		timed("let-through", func() {
			_, _, _ = unix.Syscall(unix.SYS_IOCTL, device.Fd(), 0xc020462a, uintptr(unsafe.Pointer(&control)))
		})
	}
	for range 1000 {
		var block driver.Block
		var allocErr, sizesErr error
		timed("allocation", func() { block, allocErr = card.Allocate(2 * driver.MiB) })
		timed("size", func() { _, _, sizesErr = card.Sizes() })
		if err := errors.Join(allocErr, sizesErr, card.Free(block)); err != nil {
			return err
		}
	}
	medians := map[string]time.Duration{}
	for name, all := range times {
		slices.Sort(all)
		medians[name] = all[len(all)/2]
	}
	return json.NewEncoder(os.Stdout).Encode(medians)
}
