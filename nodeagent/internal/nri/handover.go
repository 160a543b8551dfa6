package nri

import (
	"errors"
	"fmt"
	"slices"

	"github.com/containerd/nri/pkg/api"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/nodeagent/internal/cgroup"
	"github.com/gpuslice/gpuslice/nodeagent/internal/podstore"
)

const (
	// cardsVariable lists a container's card UUIDs. It also proves that the plugin saw the container being created.
	cardsVariable = "GPUSLICE_CARDS"
	// visibleDevices tells NVIDIA's runtime which cards to add.
	visibleDevices = "NVIDIA_VISIBLE_DEVICES"
)

func cardList(pod *podstore.Pod, container string) string {
	return share.DeviceNamesUUID.List(pod.Allocation.Grants(container))
}

// addCards hands a share container its cards, or sees to it that NVIDIA's runtime can.
func (h *hooks) addCards(c podstore.Container, sandbox *api.PodSandbox, ctr *api.Container, adjustment *api.ContainerAdjustment) {
	grants := c.Pod.Allocation.Grants(c.Name)
	adjustment.AddEnv(cardsVariable, cardList(c.Pod, c.Name))
	if h.CDIKind != "" {
		for _, grant := range grants {
			adjustment.AddCDIDevice(&api.CDIDevice{Name: h.CDIKind + "=" + grant.UUID})
		}
		return
	}
	// A pod's variables cannot be changed. This one has bare UUIDs if the pod was admitted before names
	// were qualified, and is empty if it was bound by an extender that writes no qualified names.
	if slices.Contains(ctr.Env, visibleDevices+"="+cardList(c.Pod, c.Name)) || slices.Contains(ctr.Env, visibleDevices+"=") {
		adjustment.AddEnv(visibleDevices, h.DeviceNames.For(sandbox.GetRuntimeHandler()).List(grants))
	}
}

// asksRuntime reports whether a container asks NVIDIA's runtime for its own cards, by either of their names.
func asksRuntime(c podstore.Container, ctr *api.Container) bool {
	return slices.ContainsFunc([]share.DeviceNames{share.DeviceNamesUUID, share.DeviceNamesQualified}, func(names share.DeviceNames) bool {
		return slices.Contains(ctr.Env, visibleDevices+"="+names.List(c.Pod.Allocation.Grants(c.Name)))
	})
}

// lacksCards reports whether a share container was created while the plugin
// was away. One that was created under the Env hand-over has its cards anyway.
func (h *hooks) lacksCards(c podstore.Container, ctr *api.Container) bool {
	return h.CDIKind != "" && c.Pod.HasShare(c.Name) && !c.Admitted && !asksRuntime(c, ctr)
}

// stop ends a container that runs without its cards. Left alone it would fail obscurely, or run slowly on the CPU.
func (h *hooks) stop(c podstore.Container, ctr *api.Container) {
	first, err := h.Cgroups.FindFirst(ctr.Id, int(ctr.Pid))
	if err == nil {
		defer first.Close()
		err = first.Kill()
	}
	switch {
	case err == nil:
		h.reportMissing(c, "it was stopped")
	case errors.Is(err, cgroup.ErrGone):
		h.reportMissing(c, "it has ended")
	default:
		h.reportMissing(c, fmt.Sprintf("stopping it failed (%v), so delete the pod", err))
	}
}

func (h *hooks) reportMissing(c podstore.Container, outcome string) {
	h.Report(podstore.Incident{Pod: c.Pod, Reason: podstore.CardMissing, Message: fmt.Sprintf(
		"Container %q was created without its card while the node agent was away, and %s; a restart gives it the card", c.Name, outcome)})
}
