package call

import "bytes"

const (
	// commandUUID takes an index, flags, a length and 256 bytes of text. NV2080_CTRL_CMD_GPU_GET_GID_INFO
	commandUUID, uuidParamsSize, uuidText = 0x2080014a, 268, 12
	// commandSubdevice takes an instance number and a handle. NV0080_CTRL_CMD_GPU_FIND_SUBDEVICE_HANDLE
	commandSubdevice, subdeviceParamsSize, subdeviceHandle = 0x800293, 8, 4
)

// Driver is the driver, through the caller's own open file: no other can use the caller's objects.
type Driver interface {
	// Ioctl reports whether the system call succeeded.
	Ioctl(request uint32, argument *Buffer) bool
}

// Buffer is memory that the driver reads and writes. Every pointer that the driver follows is one that
// is declared here, so a caller cannot aim it at the gate's memory.
type Buffer struct {
	Bytes []byte
	// If Next is set, its address goes in Bytes, at PointerAt.
	Next      *Buffer
	PointerAt int
}

func request(kind, size uint32) uint32 {
	const readWrite = 3 << 30
	return readWrite | size<<16 | kind
}

// control reports whether the driver carried out a command.
func control(driver Driver, object Object, command uint32, params *Buffer) bool {
	argument := make([]byte, controlSize)
	le.PutUint32(argument, object.Client)
	le.PutUint32(argument[4:], object.Handle)
	le.PutUint32(argument[controlCommand:], command)
	le.PutUint32(argument[controlParamsSize:], uint32(len(params.Bytes)))
	return driver.Ioctl(request(Control, controlSize), &Buffer{Bytes: argument, Next: params, PointerAt: controlParams}) &&
		le.Uint32(argument[controlStatus:]) == statusOK
}

// Card asks the driver which card an object stands for. It returns the UUID, or nothing.
func (o Object) Card(driver Driver) string {
	params := make([]byte, uuidParamsSize)
	if !control(driver, o, commandUUID, &Buffer{Bytes: params}) {
		// Only a subdevice tells its UUID, so this may be the device above one.
		found := make([]byte, subdeviceParamsSize)
		if !control(driver, o, commandSubdevice, &Buffer{Bytes: found}) {
			return ""
		}
		o.Handle = le.Uint32(found[subdeviceHandle:])
		if !control(driver, o, commandUUID, &Buffer{Bytes: params}) {
			return ""
		}
	}
	uuid, _, _ := bytes.Cut(params[uuidText:], []byte{0})
	return string(uuid)
}
