// Package call reads the ioctls by which a process allocates card memory or asks for a card's size, and words
// the gate's answers. It does no I/O of its own, and trusts nothing that it reads.
//
// The layouts are those of NVIDIA's open kernel modules from 535 to 595, all little-endian.
package call

import "encoding/binary"

// The low 16 bits of the requests that the gate is shown. The bits above hold the argument's size.
const (
	Control = 'F'<<8 | 0x2a // NV_ESC_RM_CONTROL
	Alloc   = 'F'<<8 | 0x2b // NV_ESC_RM_ALLOC
	Heap    = 'F'<<8 | 0x4a // NV_ESC_RM_VID_HEAP_CONTROL

	// RequestMask selects those bits.
	RequestMask = 0xffff
)

// Requests lists what a seccomp filter must show to the gate.
var Requests = []uint64{Control, Alloc, Heap}

// Sizes of arguments, and offsets in them. Each starts with the client's handle and an object's.
const (
	allocSize, allocStatus           = 48, 40 // NVOS64_PARAMETERS
	shortAllocSize, shortAllocStatus = 32, 28 // NVOS21_PARAMETERS
	allocClass, allocParams          = 12, 16
	memoryParamsBytes                = 64 // in NV_MEMORY_ALLOCATION_PARAMS

	heapSize                             = 184 // NVOS32_PARAMETERS
	heapFunction, heapStatus             = 8, 20
	heapFlags, heapAttributes, heapBytes = 52, 56, 88 // when it allocates
	heapTotal, heapFree, heapLargestFree = 24, 32, 56 // when it asks for sizes

	controlSize                      = 32 // NVOS54_PARAMETERS
	controlCommand, controlFlags     = 8, 12
	controlParams, controlParamsSize = 16, 24
	controlStatus                    = 28
)

const (
	classCardMemory                = 0x40
	functionAllocate, functionInfo = 2, 5
	flagVirtual                    = 0x80000
	// locationMask selects the attributes that are 0 for card memory.
	locationMask = 3 << 25

	statusOK, statusNoMemory = 0, 0x51
)

var le = binary.LittleEndian

// Memory is the calling process's memory.
type Memory interface {
	// Read reports whether it could fill all of into.
	Read(address uint64, into []byte) bool
}

// Write is a part of an answer: bytes to put in the caller's memory.
type Write struct {
	Address uint64
	Bytes   []byte
}

// Object names one of the driver's objects. A call's object is a device or a subdevice, and so stands for a card.
type Object struct{ Client, Handle uint32 }

// Call is an Allocation or a SizeQuery.
type Call interface{ Target() Object }

// Target returns the object itself, so that a call that embeds one is a Call.
func (o Object) Target() Object { return o }

// Allocation asks for card memory.
type Allocation struct {
	Object
	Bytes uint64

	statusAddress uint64
}

// Refusal is the driver's answer when the card is full.
func (a Allocation) Refusal() []Write { return []Write{status(a.statusAddress, statusNoMemory)} }

func status(address uint64, value uint32) Write { return Write{address, le.AppendUint32(nil, value)} }

// Read returns the call that an ioctl makes, or nil if it is of another kind or is not understood.
func Read(request uint32, address uint64, memory Memory) Call {
	var read func(argument []byte, address uint64, memory Memory) Call
	kind, size := request&RequestMask, request>>16&0x3fff
	switch {
	case kind == Alloc && (size == allocSize || size == shortAllocSize):
		read = readAlloc
	case kind == Heap && size == heapSize:
		read = readHeap
	case kind == Control && size == controlSize:
		read = readControl
	default:
		return nil
	}
	argument := make([]byte, size)
	if !memory.Read(address, argument) {
		return nil
	}
	return read(argument, address, memory)
}

func objectOf(argument []byte) Object { return Object{le.Uint32(argument), le.Uint32(argument[4:])} }

func readAlloc(argument []byte, address uint64, memory Memory) Call {
	if le.Uint32(argument[allocClass:]) != classCardMemory {
		return nil
	}
	params := make([]byte, memoryParamsBytes+8)
	if !memory.Read(le.Uint64(argument[allocParams:]), params) {
		return nil
	}
	a := Allocation{objectOf(argument), le.Uint64(params[memoryParamsBytes:]), address + allocStatus}
	if len(argument) == shortAllocSize {
		a.statusAddress = address + shortAllocStatus
	}
	return a
}

func readHeap(argument []byte, address uint64, _ Memory) Call {
	switch function := le.Uint32(argument[heapFunction:]); {
	case function == functionInfo:
		return heapQuery{objectOf(argument), address, argument}
	case function == functionAllocate && le.Uint32(argument[heapFlags:])&flagVirtual == 0 && le.Uint32(argument[heapAttributes:])&locationMask == 0:
		return Allocation{objectOf(argument), le.Uint64(argument[heapBytes:]), address + heapStatus}
	}
	return nil
}
