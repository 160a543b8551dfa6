package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"net"
	"slices"
	"time"

	"github.com/gpuslice/gpuslice/e2e/internal/driver"
)

// workload is one process's hold on one card. It lasts as long as conn.
type workload struct {
	peer
	conn   *net.UnixConn
	demand driver.Demand
	record driver.Process
	// charged bytes of its memory count against limit.
	limit   *limit
	charged uint64
	turn
}

func (m *machine) serveWorkload(uuid string, conn *net.UnixConn) {
	who, err := identify(conn)
	if err != nil {
		log.Printf("identifying a workload: %v", err)
		return
	}
	w := &workload{peer: who, conn: conn, record: driver.Process{PID: who.pid, Started: time.Now()}}
	c := m.attach(uuid, w)
	if c == nil {
		return
	}
	defer m.detach(c, w)
	for decoder, encoder := json.NewDecoder(conn), json.NewEncoder(conn); ; {
		var demand driver.Demand
		if decoder.Decode(&demand) != nil {
			return
		}
		var grant driver.Grant
		if err := m.grant(c, w, demand); err != nil {
			grant.Error = err.Error()
		}
		if encoder.Encode(grant) != nil {
			return
		}
	}
}

func (m *machine) attach(uuid string, w *workload) *card {
	m.mu.Lock()
	defer m.mu.Unlock()
	c := m.card(uuid)
	if c != nil {
		c.workloads = append(c.workloads, w)
	}
	return c
}

func (m *machine) detach(c *card, w *workload) {
	m.mu.Lock()
	defer m.mu.Unlock()
	c.workloads = slices.DeleteFunc(c.workloads, func(other *workload) bool { return other == w })
	w.record.Ended, w.record.Paused = time.Now(), false
	c.ended = append(c.ended, w.record)
}

func (m *machine) grant(c *card, w *workload, demand driver.Demand) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	w.record.Host = demand.Host
	if err := m.allocate(c, w, demand.Bytes); err != nil {
		w.record.FailedAllocations++
		return err
	}
	if demand.Bytes != w.demand.Bytes {
		w.record.Bytes, w.record.MemoryChanged = demand.Bytes, time.Now()
	}
	w.demand = demand
	select {
	case m.newWork <- struct{}{}:
	default:
	}
	return nil
}

// allocate checks that w may hold bytes in all, and charges the change to its cgroup's limit.
func (m *machine) allocate(c *card, w *workload, bytes uint64) error {
	if c.Lost {
		return errors.New("the card is lost")
	}
	if bytes <= w.demand.Bytes {
		w.charged -= min(w.charged, w.demand.Bytes-bytes)
		return nil
	}
	more := bytes - w.demand.Bytes
	if free := c.free(); more > free {
		return fmt.Errorf("out of memory: the card has %d MiB free", free/driver.MiB)
	}
	if m.config.CgroupLimits != driver.LimitsCharged || c.InertLimits {
		return nil
	}
	l := c.limitOver(w.pid)
	if l != nil && c.chargedTo(l)+more > l.hard {
		return fmt.Errorf("out of memory: the cgroup is limited to %d MiB", l.hard/driver.MiB)
	}
	if l != w.limit {
		w.limit, w.charged = l, 0
	}
	w.charged += more
	return nil
}
