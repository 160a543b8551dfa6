package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os/exec"
	"strings"
	"syscall"
	"time"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/nodeagent/internal/cuda"
	"github.com/gpuslice/gpuslice/nodeagent/internal/enforcer"
)

const (
	// limitMiB leaves room for a CUDA context, which takes several hundred MiB by itself.
	limitMiB = 1536
	// modestMiB fits in the limit, and greedyMiB does not.
	modestMiB, greedyMiB = 256, limitMiB
)

// verdict returns what was seen, as an error unless it is good.
func verdict(good bool, format string, args ...any) (string, error) {
	if good {
		return fmt.Sprintf(format, args...), nil
	}
	return "", fmt.Errorf(format, args...)
}

func (m *machine) checkInventory(ctx context.Context) (string, error) {
	out, err := exec.CommandContext(ctx, "nvidia-smi", "--query-gpu=uuid,name,memory.total", "--format=csv,noheader,nounits").Output()
	if err != nil {
		return "", fmt.Errorf("running nvidia-smi: %w", err)
	}
	theirs := strings.Split(strings.TrimSpace(string(out)), "\n")
	if len(theirs) != len(m.inventory.Cards) {
		return verdict(false, "the agent finds %d cards, and nvidia-smi %d", len(m.inventory.Cards), len(theirs))
	}
	for i, card := range m.inventory.Cards {
		// nvidia-smi may round up where the agent rounds down.
		describe := func(mib int64) string { return fmt.Sprintf("%s, %s, %d", card.UUID, card.Model, mib) }
		if theirs[i] != describe(card.TotalMemoryMiB) && theirs[i] != describe(card.TotalMemoryMiB+1) {
			return verdict(false, "the agent finds %q, and nvidia-smi %q", describe(card.TotalMemoryMiB), theirs[i])
		}
	}
	return verdict(true, "every card agrees with nvidia-smi; this one has %d MiB usable, and other processes hold %d",
		m.card.UsableMemoryMiB, m.card.ForeignMemoryMiB)
}

// startModest runs a workload that is within its limit, and waits until the agent counts its memory.
func (m *machine) startModest(ctx context.Context, computeMilli int64) (*workload, error) {
	if m.card.Levels.Memory == v1alpha1.MemoryLevelNone {
		return nil, skipped(m.card.Message)
	}
	w, err := m.start(ctx, share.Use{MemoryMiB: limitMiB, ComputeMilli: computeMilli})
	if err != nil {
		return nil, err
	}
	if _, err := w.process.Ask(cuda.Allocate, modestMiB); err != nil {
		return nil, err
	}
	return w, await(ctx, "the workload's memory to be attributed to it", func() bool { return m.usedMiB(w) >= modestMiB })
}

func (m *machine) usedMiB(w *workload) uint64 {
	bytes, _ := m.enforcer.Snapshot().States[m.card.UUID].ContainerUse(w.Pod.UID, w.Name)
	return bytes / share.MiB
}

func (m *machine) totals(w *workload) enforcer.Totals {
	return m.enforcer.Snapshot().Totals[enforcer.ContainerKey{PodUID: w.Pod.UID, Name: w.Name}]
}

func (m *machine) checkAttribution(ctx context.Context) (string, error) {
	w, err := m.startModest(ctx, 0)
	if err != nil {
		return "", err
	}
	mib := m.usedMiB(w)
	return verdict(mib >= modestMiB && mib <= limitMiB, "a process that allocated %d MiB counts as %d MiB of its container, context included", modestMiB, mib)
}

func (m *machine) checkKill(ctx context.Context) (string, error) {
	neighbour, err := m.startModest(ctx, 0)
	if err != nil {
		return "", err
	}
	greedy, err := m.startModest(ctx, 0)
	if err != nil {
		return "", err
	}
	// The kill may come before the answer.
	start := time.Now()
	_, askErr := greedy.process.Ask(cuda.Allocate, greedyMiB)
	if err := await(ctx, "the kill", greedy.hasEnded); err != nil {
		return "", errors.Join(askErr, err)
	}
	took := time.Since(start).Round(10 * time.Millisecond)
	if m.totals(greedy).Kills != 1 {
		return verdict(false, "the workload ended by itself: %v", greedy.state.Load())
	}
	if _, err := neighbour.process.Ask(cuda.Allocate, 1); err != nil {
		return "", fmt.Errorf("the neighbour suffered: %w", err)
	}
	return verdict(took <= 2*time.Second, "killed %v after passing its limit (want 2s at most); its neighbour ran on", took)
}

func (m *machine) checkDriverLimit(ctx context.Context) (string, error) {
	if m.card.Levels.Memory != v1alpha1.MemoryLevelDriver {
		return "", skipped("the driver holds no limits for cgroups")
	}
	w, err := m.start(ctx, share.Use{MemoryMiB: limitMiB})
	if err != nil {
		return "", err
	}
	m.enforcer.SetLimits(ctx, w.Container, w.cgroupDir)
	if _, err := w.process.Ask(cuda.Allocate, modestMiB); err != nil {
		return "", fmt.Errorf("an allocation within the limit failed: %w", err)
	}
	_, refusal := w.process.Ask(cuda.Allocate, greedyMiB)
	if err := sleep(ctx, 2*time.Second); err != nil {
		return "", err
	}
	if refusal == nil || w.hasEnded() {
		return verdict(false, "the driver let an allocation pass the limit")
	}
	return verdict(true, "an allocation past the limit failed (%v), and nothing was killed", refusal)
}

// startBusy runs a workload that always has a kernel waiting.
func (m *machine) startBusy(ctx context.Context, computeMilli int64) (*workload, error) {
	if m.card.Levels.Compute != v1alpha1.ComputeLevelThrottle {
		return nil, skipped(m.card.Message)
	}
	w, err := m.startModest(ctx, computeMilli)
	if err == nil {
		_, err = w.process.Ask(cuda.Spin, 0)
	}
	return w, err
}

// measure lets the loop settle, and then returns the kernels that each workload
// finishes in one window, and the percent of a core that the loop takes.
func (m *machine) measure(ctx context.Context, workloads ...*workload) (kernels []float64, cost float64, err error) {
	kernels = make([]float64, len(workloads))
	addAfter := func(d time.Duration, sign float64) {
		err = errors.Join(err, sleep(ctx, d))
		for i, w := range workloads {
			finished, askErr := w.process.Ask(cuda.Count, 0)
			kernels[i], err = kernels[i]+sign*float64(finished), errors.Join(err, askErr)
		}
		var usage syscall.Rusage
		err = errors.Join(err, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
		cost += sign * 100 * float64(usage.Utime.Nano()+usage.Stime.Nano()) / float64(m.window)
	}
	addAfter(m.window/3, -1)
	addAfter(m.window, 1)
	return kernels, cost, err
}

func (m *machine) checkAlone(ctx context.Context) (string, error) {
	w, err := m.startBusy(ctx, 250)
	if err != nil {
		return "", err
	}
	_, cost, err := m.measure(ctx, w)
	if err != nil {
		return "", err
	}
	_, busy := m.enforcer.Snapshot().States[m.card.UUID].ContainerUse(w.Pod.UID, w.Name)
	paused := m.totals(w).Throttled
	return verdict(busy > .95 && paused == 0 && cost < 1,
		"a share of 25 used %.0f%% of the card (want over 95) and was paused for %v; the loop took %.2f%% of a core (want under 1)", 100*busy, paused, cost)
}

// checkThrottling goes by the work that gets done, and not by the driver's samples, on which the loop itself relies.
func (m *machine) checkThrottling(ctx context.Context) (string, error) {
	small, err := m.startBusy(ctx, 250)
	if err != nil {
		return "", err
	}
	large, err := m.startBusy(ctx, 750)
	if err != nil {
		return "", err
	}
	kernels, cost, err := m.measure(ctx, small, large)
	if err != nil {
		return "", err
	}
	part := 100 * kernels[0] / (kernels[0] + kernels[1])
	paused := m.totals(small).Throttled
	return verdict(math.Abs(part-25) <= 5,
		"shares of 25 and 75 did %.1f%% and %.1f%% of the work (want within 5), with %.1fs of pauses; the loop took %.2f%% of a core",
		part, 100-part, paused.Seconds(), cost)
}
