package gate

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// maxCalls is how many calls are answered at once. Others wait in the kernel.
const maxCalls = 64

// notification is the kernel's seccomp_notif.
type notification struct {
	id         uint64
	tid, flags uint32
	number     int32
	arch       uint32
	pointer    uint64
	args       [6]uint64
}

// entry is a call that is being answered. The kernel shows each call once, and one that is never answered waits for
// ever. So the kernel writes it straight into the journal, where the next process finds it if this one dies.
type entry struct {
	notification
	// listener is the call's descriptor, or 0 if the entry is free.
	listener int32
	// resumed is set once a second process has taken the call up.
	resumed bool
}

// journalFile is mapped by one process after another, all of the same program.
type journalFile struct {
	detached bool
	entries  [maxCalls]entry
}

type journal struct {
	*journalFile
	free chan *entry
}

func mapJournal(fd int) (*journal, error) {
	const size = unsafe.Sizeof(journalFile{})
	if err := unix.Fallocate(fd, 0, 0, int64(size)); err != nil {
		return nil, err
	}
	mapped, err := unix.MmapPtr(fd, 0, nil, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	return &journal{(*journalFile)(mapped), make(chan *entry, maxCalls)}, err
}

// take returns an entry for the next call of a listener.
func (j *journal) take(listener int) *entry {
	e := <-j.free
	*e = entry{}
	e.listener = int32(listener)
	return e
}

func (j *journal) release(e *entry) {
	e.listener = 0
	j.free <- e
}
