package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"net"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"github.com/gpuslice/gpuslice/e2e/internal/driver"
)

// maxCards is the number of handles that the library has.
const maxCards = 64

// daemon keeps the files and sockets under root in step with the machine.
type daemon struct {
	root    string
	machine *machine

	configuring sync.Mutex
	// exports is the version script with which the library was last built.
	exports     string
	cardSockets map[string]net.Listener
}

func serve(ctx context.Context, root string, config driver.Config, withControlDevice bool) error {
	d := &daemon{root: root, machine: newMachine(withControlDevice), cardSockets: map[string]net.Listener{}}
	if err := removeIfPresent(driver.ReadyPath(root)); err != nil {
		return err
	}
	if withControlDevice {
		unmount, err := mountControlDevice(d.machine, driver.ControlDevice(root))
		if err != nil {
			return err
		}
		defer unmount()
		if err := compile(cudaSource, "{ global: cu*; local: *; };\n", driver.CUDAPath(root)); err != nil {
			return err
		}
	}
	if err := d.configure(config); err != nil {
		return err
	}
	nvml, err := listen("unixpacket", filepath.Join(root, "nvml.sock"), d.machine.serveNVML)
	if err != nil {
		return err
	}
	defer nvml.Close()
	control, err := listen("unix", driver.ControlSocket(root), d.serveControl)
	if err != nil {
		return err
	}
	defer control.Close()
	if err := os.WriteFile(driver.ReadyPath(root), nil, 0o644); err != nil {
		return err
	}
	d.machine.dealSlices(ctx)
	return os.Remove(driver.ReadyPath(root))
}

func (d *daemon) serveControl(conn *net.UnixConn) {
	var command driver.Command
	err := json.NewDecoder(conn).Decode(&command)
	if err == nil && command.Configure != nil {
		err = d.configure(*command.Configure)
	}
	if err == nil && command.Xid != nil {
		err = d.machine.raise(*command.Xid)
	}
	outcome := driver.Outcome{State: d.machine.state()}
	if err != nil {
		outcome.Error = err.Error()
	}
	if err := json.NewEncoder(conn).Encode(outcome); err != nil {
		log.Printf("answering a command: %v", err)
	}
}

func (d *daemon) configure(config driver.Config) error {
	if err := validate(config); err != nil {
		return err
	}
	d.configuring.Lock()
	defer d.configuring.Unlock()
	if err := d.installLibrary(config); err != nil {
		return err
	}
	d.machine.configure(config)
	if err := d.listenForCards(config.Cards); err != nil || !d.machine.hasControlDevice {
		return err
	}
	return installForToolkit(d.root, config)
}

func validate(config driver.Config) error {
	var problems []error
	if len(config.Cards) > maxCards {
		problems = append(problems, fmt.Errorf("cards: at most %d", maxCards))
	}
	if !slices.Contains([]driver.CgroupLimits{driver.LimitsAbsent, driver.LimitsCharged, driver.LimitsInert}, config.CgroupLimits) {
		problems = append(problems, fmt.Errorf("cgroupLimits: %q is neither Charged nor Inert", config.CgroupLimits))
	}
	seen := map[string]bool{}
	for i, card := range config.Cards {
		if !filepath.IsLocal(card.UUID) || seen[card.UUID] {
			problems = append(problems, fmt.Errorf("cards[%d].uuid: %q must be a unique name", i, card.UUID))
		}
		seen[card.UUID] = true
		if card.ReservedMiB > card.MemoryMiB {
			problems = append(problems, fmt.Errorf("cards[%d].reservedMiB: more than memoryMiB", i))
		}
		if card.Call != "" && !slices.Contains(driver.Calls, card.Call) {
			problems = append(problems, fmt.Errorf("cards[%d].call: %q is none of %v", i, card.Call, driver.Calls))
		}
		for _, name := range faultyCalls(card) {
			if cardCalls[name] == nil {
				problems = append(problems, fmt.Errorf("cards[%d]: %q is no call about a card; leave out any version suffix", i, name))
			}
		}
	}
	return errors.Join(problems...)
}

func faultyCalls(card driver.Card) []string {
	names := slices.Clone(card.Unsupported)
	for name := range card.Errors {
		names = append(names, name)
	}
	for name := range card.Slow {
		names = append(names, name)
	}
	return names
}

func (d *daemon) listenForCards(cards []driver.Card) error {
	for uuid, listener := range d.cardSockets {
		if !slices.ContainsFunc(cards, func(card driver.Card) bool { return card.UUID == uuid }) {
			listener.Close()
			delete(d.cardSockets, uuid)
		}
	}
	for _, card := range cards {
		if d.cardSockets[card.UUID] != nil {
			continue
		}
		listener, err := listen("unix", driver.CardSocket(d.root, card.UUID), func(conn *net.UnixConn) {
			d.machine.serveWorkload(card.UUID, conn)
		})
		if err != nil {
			return err
		}
		d.cardSockets[card.UUID] = listener
	}
	return nil
}

// listen serves each connection to path, from any user, on its own goroutine.
func listen(network, path string, handle func(*net.UnixConn)) (net.Listener, error) {
	if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), removeIfPresent(path)); err != nil {
		return nil, err
	}
	var listener *net.UnixListener
	err := driver.ViaShortPath(path, func(short string) (err error) {
		listener, err = net.ListenUnix(network, &net.UnixAddr{Name: short})
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	listener.SetUnlinkOnClose(false) // the short path has lost its meaning by then
	go func() {
		for {
			conn, err := listener.AcceptUnix()
			if err != nil {
				if !errors.Is(err, net.ErrClosed) {
					log.Printf("%s: %v", path, err)
				}
				return
			}
			go func() {
				defer conn.Close()
				handle(conn)
			}()
		}
	}()
	return listener, os.Chmod(path, 0o666)
}

func removeIfPresent(path string) error {
	if err := os.Remove(path); !errors.Is(err, os.ErrNotExist) {
		return err
	}
	return nil
}
