package driver

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
)

// ViaShortPath calls use with another name for path, one that fits in a socket
// address however deep the directory lies.
func ViaShortPath(path string, use func(short string) error) error {
	dir, err := os.Open(filepath.Dir(path))
	if err != nil {
		return err
	}
	defer dir.Close()
	return use(fmt.Sprintf("/proc/self/fd/%d/%s", dir.Fd(), filepath.Base(path)))
}

// connect does without package net so that gpuload links statically and runs in any image.
func connect(path string) (*os.File, error) {
	fd, err := syscall.Socket(syscall.AF_UNIX, syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	err = ViaShortPath(path, func(short string) error {
		return syscall.Connect(fd, &syscall.SockaddrUnix{Name: short})
	})
	if err == nil {
		err = syscall.SetNonblock(fd, true)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("connecting to %s: %w", path, err), syscall.Close(fd))
	}
	return os.NewFile(uintptr(fd), path), nil
}
