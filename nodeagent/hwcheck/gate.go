package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/nodeagent/internal/card"
	"github.com/gpuslice/gpuslice/nodeagent/internal/cuda"
	"github.com/gpuslice/gpuslice/nodeagent/internal/gate"
	"github.com/gpuslice/gpuslice/nodeagent/internal/gate/launcher"
)

// canGate returns why the gate's checks do not apply, or nil.
func (m *machine) canGate() error {
	if m.card.Levels.Memory == v1alpha1.MemoryLevelNone {
		return skipped(m.card.Message)
	}
	if err := launcher.Supported(); err != nil {
		return skipped(err.Error())
	}
	return nil
}

// checkSelfTest also runs on a card at the level Driver, where the agent would not.
func (m *machine) checkSelfTest(ctx context.Context) (string, error) {
	if err := m.canGate(); err != nil {
		return "", err
	}
	start := time.Now()
	result := m.selfTest.Run(ctx, m.card.UUID, func(int) {})
	if result.Failure != "" {
		return "", errors.New(result.Failure)
	}
	return verdict(result.ContextMiB <= share.ContextMiB,
		"CUDA saw the limit as the card's size, was refused past it and went on, in %v; its context took %d MiB (want %d at most)",
		time.Since(start).Round(10*time.Millisecond), result.ContextMiB, share.ContextMiB)
}

// checkGate fills a share to the brim and runs kernels in it, which shows what the driver adds unseen.
func (m *machine) checkGate(ctx context.Context) (string, error) {
	if err := m.canGate(); err != nil {
		return "", err
	}
	w, err := m.start(ctx, share.Use{MemoryMiB: limitMiB}, gate.Limit{UUID: m.card.UUID, Bytes: limitMiB * share.MiB, Reserve: card.UnseenMiB * share.MiB})
	if err != nil {
		return "", err
	}
	count := func() int64 { n, _ := w.process.Ask(cuda.Count, 0); return n }
	if _, err := w.process.Ask(cuda.Spin, 0); err != nil {
		return "", err
	}
	if err := await(ctx, "the first kernel", func() bool { return count() > 0 || w.hasEnded() }); err != nil {
		return "", err
	}
	for step, taken := int64(modestMiB), int64(0); step >= 2; {
		switch _, err := w.process.Ask(cuda.Allocate, step); {
		case errors.Is(err, cuda.ErrOutOfMemory):
			step /= 2
		case err != nil:
			return "", err
		case taken+step > limitMiB:
			return "", fmt.Errorf("the gate let %d MiB through a limit of %d MiB", taken+step, limitMiB)
		default:
			taken += step
		}
	}
	before := count()
	if err := sleep(ctx, 3*time.Second); err != nil {
		return "", err
	}
	status, _ := m.gates.Status(w.gate)
	used, kernels := m.usedMiB(w), count()-before
	if w.hasEnded() {
		return verdict(false, "the workload ended at its limit: %v", w.state.Load())
	}
	return verdict(used <= limitMiB && used >= limitMiB-2*card.UnseenMiB && kernels > 0 && status.Unchecked == 0,
		"a workload that took all that it could holds %d of %d MiB, and ran %d kernels after %d refusals; %d allocations went unchecked",
		used, limitMiB, kernels, status.Cards[m.card.UUID].Count, status.Unchecked)
}
