package main

import (
	"bytes"
	"encoding/binary"
	"errors"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/gpuslice/gpuslice/e2e/internal/driver"
)

// controlDevice stands for /dev/nvidiactl. It is a file system of one regular file, because FUSE
// lets a program answer real ioctls, and few kernels have CUSE, which would make it a character device.
type controlDevice struct {
	fuse.RawFileSystem
	machine *machine
}

// mountControlDevice needs root, and belongs in a mount namespace that ends with the daemon's user.
func mountControlDevice(m *machine, path string) (unmount func(), err error) {
	unmount = func() { _ = unix.Unmount(path, unix.MNT_DETACH) }
	unmount() // A daemon that was killed leaves its mount.
	if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, nil, 0o666)); err != nil {
		return nil, err
	}
	device := &controlDevice{RawFileSystem: fuse.NewDefaultRawFileSystem(), machine: m}
	server, err := fuse.NewServer(device, path, &fuse.MountOptions{Name: "fakegpu", AllowOther: true, DirectMountStrict: true, DisableXAttrs: true})
	if err != nil {
		return nil, &os.PathError{Op: "mounting a FUSE file on", Path: path, Err: err}
	}
	go server.Serve()
	return unmount, nil
}

func (*controlDevice) GetAttr(_ <-chan struct{}, _ *fuse.GetAttrIn, out *fuse.AttrOut) fuse.Status {
	out.Attr = fuse.Attr{Ino: fuse.FUSE_ROOT_ID, Mode: syscall.S_IFREG | 0o666, Nlink: 1}
	out.SetTimeout(24 * time.Hour)
	return fuse.OK
}

func (*controlDevice) StatFs(<-chan struct{}, *fuse.InHeader, *fuse.StatfsOut) fuse.Status {
	return fuse.OK
}

func (d *controlDevice) Open(_ <-chan struct{}, _ *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	d.machine.mu.Lock()
	defer d.machine.mu.Unlock()
	out.Fh = uint64(d.machine.newHandle())
	return fuse.OK
}

// Flush answers ENOSYS, after which the kernel stops asking. Closing a copy of a descriptor then costs nothing.
func (*controlDevice) Flush(<-chan struct{}, *fuse.FlushIn) fuse.Status { return fuse.ENOSYS }

// Release comes when the last copy of a descriptor is closed.
func (d *controlDevice) Release(_ <-chan struct{}, in *fuse.ReleaseIn) { d.machine.closeFile(in.Fh) }

func (d *controlDevice) Ioctl(_ <-chan struct{}, in *fuse.IoctlIn, argument []byte, _ *fuse.IoctlOut, result []byte) fuse.Status {
	m, from := d.machine, caller{thread: int(in.Pid), file: in.Fh}
	if byte(in.Cmd>>8) != driver.Magic || len(argument) != len(result) {
		return fuse.EINVAL
	}
	copy(result, argument)
	var known bool
	switch driver.Escape(in.Cmd) {
	case driver.EscapeAlloc:
		known = edit(result, func(a *driver.AllocArgs) { a.Status = m.newObject(from, &a.NewObject) }) ||
			edit(result, func(a *driver.ShortAllocArgs) { a.Status = m.newObject(from, &a.NewObject) })
	case driver.EscapeFree:
		known = edit(result, func(a *driver.FreeArgs) { a.Status = m.freeObject(from, a.Client, a.Handle) })
	case driver.EscapeHeap:
		known = edit(result, func(a *driver.HeapArgs) { a.Status = m.heap(from, a) })
	case driver.EscapeControl:
		known = edit(result, func(a *driver.ControlArgs) { a.Status = m.control(from, a) })
	}
	if !known {
		return fuse.EINVAL
	}
	return fuse.OK
}

// edit lets change work on data as a T, if it has the size of one.
func edit[T any](data []byte, change func(*T)) bool {
	var value T
	if binary.Size(value) != len(data) {
		return false
	}
	_, _ = binary.Decode(data, binary.NativeEndian, &value) // The size is right.
	change(&value)
	_, _ = binary.Encode(data, binary.NativeEndian, value)
	return true
}

// caller is the thread that makes an ioctl, and the open file through which it does.
type caller struct {
	thread int
	file   uint64
}

// follow lets use work on the T at an address of the caller's, and writes back any change if it succeeds.
func follow[T any](from caller, address uint64, use func(*T) driver.Status) driver.Status {
	data := make([]byte, binary.Size(new(T)))
	local, remote := []unix.Iovec{{Base: &data[0], Len: uint64(len(data))}}, []unix.RemoteIovec{{Base: uintptr(address), Len: len(data)}}
	if n, _ := unix.ProcessVMReadv(from.thread, local, remote, 0); n != len(data) {
		return driver.StatusBadAddress
	}
	var status driver.Status
	before := bytes.Clone(data)
	if edit(data, func(value *T) { status = use(value) }); status != driver.StatusOK || bytes.Equal(data, before) {
		return status
	}
	if n, _ := unix.ProcessVMWritev(from.thread, local, remote, 0); n != len(data) {
		return driver.StatusBadAddress
	}
	return driver.StatusOK
}
