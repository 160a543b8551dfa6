package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/gpuslice/gpuslice/e2e/internal/driver"
)

func run(ctx context.Context, o options) error {
	if len(o.sockets) == 0 {
		o.sockets, _ = filepath.Glob(driver.CardSocket(driver.ContainerRoot, "*"))
	}
	uuids := make([]string, len(o.sockets))
	for i, socket := range o.sockets {
		uuids[i] = filepath.Base(filepath.Dir(socket))
	}
	fmt.Println("cards:", cmp.Or(strings.Join(uuids, ","), "none"))
	if o.list {
		return nil
	}
	if o.limit > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, o.limit)
		defer cancel()
	}
	if !sleep(ctx, o.after) {
		return nil
	}
	for _, memory := range o.children {
		if err := startChild(o, memory); err != nil {
			return err
		}
	}
	// A parent with no memory of its own leaves the cards to its children, like a notebook server.
	if o.memory > 0 || o.grow > 0 || o.busy > 0 && len(o.children) == 0 {
		if err := load(ctx, o); err != nil {
			if !o.keepGoing {
				return err
			}
			logf("%v", err)
		}
	}
	<-ctx.Done()
	return nil
}

// load takes memory on each card, step by step. What it took is held until the process ends.
func load(ctx context.Context, o options) error {
	if len(o.sockets) == 0 {
		return errors.New("allocation failed: no card is visible")
	}
	var cards []*driver.Context
	for _, socket := range o.sockets {
		card, err := driver.Open(socket)
		if err != nil {
			return err
		}
		cards = append(cards, card)
	}
	host, _ := os.Hostname()
	for memory := o.memory; ; {
		for _, card := range cards {
			demand := driver.Demand{Bytes: uint64(memory), Busy: o.busy, Ahead: o.ahead, Kind: o.kind, HideMemory: o.hideMemory, Host: host}
			if err := card.Use(demand); err != nil {
				return fmt.Errorf("allocation of %d MiB failed: %w", memory/driver.MiB, err)
			}
		}
		logf("holding %d MiB", memory/driver.MiB)
		if o.grow == 0 || o.until > 0 && memory >= o.until || !sleep(ctx, o.every) {
			return nil
		}
		if memory += o.grow; o.until > 0 {
			memory = min(memory, o.until)
		}
	}
}

// startChild runs a process that ends with this one. Its own end is only logged.
func startChild(o options, memory size) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	child := exec.Command(self, "--memory", memory.String(), "--busy", strconv.Itoa(o.busy), "--ahead", o.ahead.String())
	for _, socket := range o.sockets {
		child.Args = append(child.Args, "--socket", socket)
	}
	child.Stdout, child.Stderr = os.Stdout, os.Stderr
	child.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	if err := child.Start(); err != nil {
		return err
	}
	go func() {
		_ = child.Wait() // ProcessState says how it ended
		logf("child of %d MiB ended: %s", memory/driver.MiB, child.ProcessState)
	}()
	return nil
}

// sleep reports whether all of d passed before ctx ended.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}
