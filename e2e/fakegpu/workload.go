package main

import (
	"cmp"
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
	// inObjects is the memory that it has taken through the control device.
	inObjects uint64
	// charged bytes of its memory count against limit.
	limit   *limit
	charged uint64
	turn
}

func (w *workload) held() uint64 { return w.demand.Bytes + w.inObjects }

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
		if encoder.Encode(m.grant(c, w, demand)) != nil {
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

func (m *machine) grant(c *card, w *workload, demand driver.Demand) driver.Grant {
	m.mu.Lock()
	defer m.mu.Unlock()
	w.record.Host = demand.Host
	if err := m.allocate(c, w, demand.Bytes+w.inObjects); err != nil {
		return driver.Grant{Error: err.Error()}
	}
	w.demand = demand
	c.recordMemory(w)
	select {
	case m.newWork <- struct{}{}:
	default:
	}
	grant := driver.Grant{Instance: c.instance(), Call: cmp.Or(c.Call, driver.CallAlloc), ContextMiB: c.ContextMiB}
	if !m.hasControlDevice {
		grant.Call = driver.CallUnseen
	}
	return grant
}

// recordMemory follows each change of what w holds.
func (c *card) recordMemory(w *workload) {
	if w.record.Bytes == w.held() {
		return
	}
	w.record.Bytes, w.record.MemoryChanged = w.held(), time.Now()
	var together uint64
	for _, other := range c.workloads {
		if other.record.Host == w.record.Host {
			together += other.held()
		}
	}
	c.peaks[w.record.Host] = max(c.peaks[w.record.Host], together)
}

// allocate checks that w may hold bytes in all, and charges the change to its cgroup's limit.
func (m *machine) allocate(c *card, w *workload, bytes uint64) (err error) {
	defer func() {
		if err != nil {
			w.record.FailedAllocations++
		}
	}()
	if c.Lost {
		return errors.New("the card is lost")
	}
	if bytes <= w.held() {
		w.charged -= min(w.charged, w.held()-bytes)
		return nil
	}
	more := bytes - w.held()
	if free := c.free(); more > free {
		return fmt.Errorf("%w: the card has %d MiB free", driver.ErrNoMemory, free/driver.MiB)
	}
	l := m.chargingLimit(c, w)
	if l != nil && c.chargedTo(l)+more > l.hard {
		return fmt.Errorf("%w: the cgroup is limited to %d MiB", driver.ErrNoMemory, l.hard/driver.MiB)
	}
	if l != w.limit {
		w.limit, w.charged = l, 0
	}
	w.charged += more
	return nil
}

// chargingLimit is the limit that the driver holds w to, if any.
func (m *machine) chargingLimit(c *card, w *workload) *limit {
	if m.config.CgroupLimits != driver.LimitsCharged || c.InertLimits {
		return nil
	}
	return c.limitOver(w.pid)
}
