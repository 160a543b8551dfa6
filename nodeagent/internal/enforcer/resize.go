package enforcer

import (
	"errors"
	"fmt"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/nodeagent/internal/card"
	"github.com/gpuslice/gpuslice/nodeagent/internal/cgroup"
	"github.com/gpuslice/gpuslice/nodeagent/internal/gpu"
	"github.com/gpuslice/gpuslice/nodeagent/internal/podstore"
)

// moveLimits changes each container's limit wherever it has one. It gives none to a container that started without.
func (w *worker) moveLimits(device gpu.Card, limits card.MoveLimits) card.MovedLimits {
	result, uuid := card.MovedLimits{MoveLimits: limits, Errs: map[string]error{}}, w.state.Load().Status.UUID
	for id, mib := range limits {
		bytes := uint64(mib) * share.MiB
		err := w.moveDriverLimit(device, id, bytes)
		if w.config.Gates != nil {
			err = errors.Join(err, w.config.Gates.MoveLimit(id, uuid, bytes))
		}
		if err != nil {
			result.Errs[id] = err
		}
	}
	return result
}

func (w *worker) moveDriverLimit(device gpu.Card, containerID string, bytes uint64) error {
	first, err := w.config.Cgroups.FindFirst(containerID, 0)
	if errors.Is(err, cgroup.ErrGone) {
		return nil
	} else if err != nil {
		return err
	}
	defer first.Close()
	// A driver that cannot hold limits may answer anything, and has none to move.
	switch _, err := device.Charged(first.LimitDir); {
	case err == nil:
		return device.SetLimit(first.LimitDir, bytes)
	case errors.Is(err, gpu.ErrNoLimit) || !w.state.Load().MayHoldLimits():
		return nil
	default:
		return err
	}
}

// Resize returns how far the cards have come with a pod's present allocation, as the reason and the detail of a share.ResizeStatus.
func (s Snapshot) Resize(pod *podstore.Pod) (reason, detail string) {
	reason, detail = share.ResizeDone, ""
	for _, container := range pod.Allocation.Containers {
		for _, grant := range container.Cards {
			state := s.States[grant.UUID]
			if state == nil || state.Lost() {
				return share.ResizeError, fmt.Sprintf("the agent cannot reach card %s", grant.UUID)
			}
			switch progress := state.Progress(pod.UID); {
			case progress.Revision != pod.Allocation.Revision || progress.Reason == share.ResizeApplying:
				reason = share.ResizeApplying
			case progress.Reason != share.ResizeDone:
				return progress.Reason, progress.Detail
			}
		}
	}
	return reason, detail
}
