package main

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/gpuslice/gpuslice/e2e/internal/driver"
)

// allocator takes one card's memory as PyTorch does: when it is refused, it frees its cache and tries again.
type allocator struct {
	*driver.Context
	cache atomic.Pointer[driver.Block]
}

func (a *allocator) allocate(bytes size) (driver.Block, error) {
	block, err := a.Allocate(uint64(bytes))
	if errors.Is(err, driver.ErrNoMemory) {
		if cache := a.cache.Swap(nil); cache != nil {
			logf("allocation of %d MiB was refused; freeing the cache and trying again", bytes/driver.MiB)
			if err = a.Free(*cache); err == nil {
				return a.allocate(bytes)
			}
		}
	}
	if err != nil {
		return block, fmt.Errorf("allocation of %d MiB failed: %w", bytes/driver.MiB, err)
	}
	return block, nil
}

// takePart takes a part of the memory that the card shows.
func (a *allocator) takePart(part float64) error {
	total, free, err := a.Sizes()
	if err != nil {
		return err
	}
	wanted := size(float64(total) * part)
	if size(free) < wanted {
		return fmt.Errorf("%s of %s is free, which is less than the %s wanted", size(free), size(total), wanted)
	}
	_, err = a.allocate(wanted)
	return err
}

// takeMemory fills the caches, and then runs the threads.
func takeMemory(ctx context.Context, o options, cards []*allocator) error {
	for _, card := range cards {
		if o.utilization > 0 {
			if err := card.takePart(o.utilization); err != nil {
				return err
			}
		}
		if o.cache > 0 {
			block, err := card.allocate(o.cache)
			if err != nil {
				return o.tolerate(err)
			}
			card.cache.Store(&block)
		}
	}
	threads, ctx := errgroup.WithContext(ctx)
	for range o.threads {
		threads.Go(func() error {
			runtime.LockOSThread()
			defer runtime.UnlockOSThread()
			if o.loop {
				return loop(ctx, o, cards)
			}
			return o.tolerate(grow(ctx, o, cards))
		})
	}
	return threads.Wait()
}

// grow takes --memory, and then more, step by step.
func grow(ctx context.Context, o options, cards []*allocator) error {
	for held, step := size(0), o.memory; ; {
		for _, card := range cards {
			if step == 0 {
				break
			}
			if _, err := card.allocate(step); err != nil {
				return err
			}
		}
		held += step
		logf("holding %d MiB", held/driver.MiB)
		if o.grow == 0 || o.until > 0 && held >= o.until || !sleep(ctx, o.every) {
			return nil
		}
		if step = o.grow; o.until > 0 {
			step = min(step, o.until-held)
		}
	}
}

// loop allocates, holds and frees until ctx ends, and logs its counts about once a second.
// Under --keep-going it bears refusals, but no other failure.
func loop(ctx context.Context, o options, cards []*allocator) error {
	var granted, refused int
	var longest time.Duration
	report := func() { logf("loop: %d allocations, %d refused, the longest took %v", granted, refused, longest) }
	defer report()
	for reported := time.Now(); ; {
		for _, card := range cards {
			start := time.Now()
			block, err := card.allocate(o.memory)
			longest = max(longest, time.Since(start))
			switch {
			case err == nil:
				sleep(ctx, o.every)
				granted, err = granted+1, card.Free(block)
			case errors.Is(err, driver.ErrNoMemory) && o.keepGoing:
				refused, err = refused+1, nil
			}
			if err != nil {
				return err
			}
		}
		if time.Since(reported) > time.Second {
			reported = time.Now()
			report()
		}
		if !sleep(ctx, o.every) {
			return nil
		}
	}
}
