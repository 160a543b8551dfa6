package main

import (
	_ "embed"
	"fmt"
	"io"
	"log"
	"runtime"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/ebitengine/purego"

	"github.com/gpuslice/gpuslice/api/share"
)

// workloadArgument makes the program a workload.
const workloadArgument = "workload"

// A workload takes one command a line, each with a number, and answers each with a number or an error.
const (
	// allocate takes that many MiB more.
	allocate = "allocate"
	// spin runs kernels, one after the other, from then on.
	spin = "spin"
	// count answers with the number of kernels that have finished.
	count = "count"
)

// rounds makes one kernel take a few milliseconds.
const rounds = 1 << 20

//go:embed spin.ptx
var spinPTX string

// cuda is the few calls of CUDA's driver API that a workload needs, and their state.
type cuda struct {
	library, context uintptr
	finished         atomic.Int64
}

func serveWorkload(commands io.Reader, answers io.Writer) {
	// A CUDA context is current on one thread.
	runtime.LockOSThread()
	var c cuda
	// Nothing touches the card before the first command, by when the process is in its cgroup.
	open := sync.OnceValue(c.open)
	for {
		var command string
		var number uintptr
		if _, err := fmt.Fscanln(commands, &command, &number); err != nil {
			return
		}
		err := open()
		if err == nil && command == allocate {
			_, err = c.allocate(number * share.MiB)
		} else if err == nil && command == spin {
			go func() { log.Fatal(c.spin()) }()
		}
		if err != nil {
			fmt.Fprintln(answers, err)
		} else {
			fmt.Fprintln(answers, c.finished.Load())
		}
	}
}

// call runs a function of libcuda. Pointers among its arguments stay valid until it returns.
//
//go:uintptrescapes
func (c *cuda) call(name string, args ...uintptr) error {
	function, err := purego.Dlsym(c.library, name)
	if err != nil {
		return err
	}
	if result, _, _ := purego.SyscallN(function, args...); uint32(result) != 0 {
		return fmt.Errorf("%s: CUDA error %d", name, uint32(result))
	}
	return nil
}

func (c *cuda) open() (err error) {
	if c.library, err = purego.Dlopen("libcuda.so.1", purego.RTLD_NOW); err != nil {
		return err
	}
	if err := c.call("cuInit", 0); err != nil {
		return err
	}
	var device int32
	if err := c.call("cuDeviceGet", uintptr(unsafe.Pointer(&device)), 0); err != nil {
		return err
	}
	if err := c.call("cuDevicePrimaryCtxRetain", uintptr(unsafe.Pointer(&c.context)), uintptr(device)); err != nil {
		return err
	}
	return c.call("cuCtxSetCurrent", c.context)
}

// allocate also fills the memory, so that it is surely backed.
func (c *cuda) allocate(bytes uintptr) (address uintptr, err error) {
	if err := c.call("cuMemAlloc_v2", uintptr(unsafe.Pointer(&address)), bytes); err != nil {
		return 0, err
	}
	return address, c.call("cuMemsetD8_v2", address, 1, bytes)
}

// spin returns only if a call fails.
func (c *cuda) spin() error {
	runtime.LockOSThread()
	var module, kernel uintptr
	source, name := []byte(spinPTX+"\x00"), []byte("spin\x00")
	if err := c.call("cuCtxSetCurrent", c.context); err != nil {
		return err
	}
	if err := c.call("cuModuleLoadData", uintptr(unsafe.Pointer(&module)), uintptr(unsafe.Pointer(&source[0]))); err != nil {
		return err
	}
	if err := c.call("cuModuleGetFunction", uintptr(unsafe.Pointer(&kernel)), module, uintptr(unsafe.Pointer(&name[0]))); err != nil {
		return err
	}
	result, err := c.allocate(4)
	parameters := [...]unsafe.Pointer{unsafe.Pointer(&result), unsafe.Pointer(new(uint32(rounds)))}
	const blocks, threads = 16, 32
	for ; err == nil; c.finished.Add(1) {
		if err = c.call("cuLaunchKernel", kernel, blocks, 1, 1, threads, 1, 1, 0, 0, uintptr(unsafe.Pointer(&parameters)), 0); err == nil {
			err = c.call("cuCtxSynchronize")
		}
	}
	return err
}
