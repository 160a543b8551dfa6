package nri

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/containerd/nri/pkg/api"
	"k8s.io/apimachinery/pkg/util/version"

	"github.com/gpuslice/gpuslice/nodeagent/internal/cgroup"
	"github.com/gpuslice/gpuslice/nodeagent/internal/roster"
)

// cardsVariable lists a container's card UUIDs. It also proves that the plugin saw the container being created.
const cardsVariable = "GPUSLICE_CARDS"

// hooks answers the runtime on one connection.
type hooks struct {
	Config
	synchronized chan struct{}
	once         sync.Once
	end          context.CancelCauseFunc
}

// Configure turns away a runtime that would silently drop the cards.
func (h *hooks) Configure(_ context.Context, _, runtime, release string) (api.EventMask, error) {
	if h.CDIKind != "" && !addsCDIDevices(runtime, release) {
		err := fmt.Errorf("%s %s cannot add CDI devices through NRI", runtime, release)
		h.end(err)
		return 0, err
	}
	var events api.EventMask
	events.Set(api.Event_CREATE_CONTAINER, api.Event_START_CONTAINER, api.Event_POST_START_CONTAINER, api.Event_STOP_CONTAINER, api.Event_REMOVE_CONTAINER)
	if h.CDIKind != "" && takesValidators(runtime, release) {
		events.Set(api.Event_VALIDATE_CONTAINER_ADJUSTMENT)
	}
	return events, nil
}

// takesValidators is true only for the releases that are known to: the others refuse a plugin that offers to be one.
func takesValidators(runtime, release string) bool {
	v, err := version.ParseGeneric(release)
	return err == nil && (runtime == "containerd" && v.AtLeast(version.MajorMinor(2, 2)) || runtime == "cri-o" && v.AtLeast(version.MajorMinor(1, 34)))
}

// addsCDIDevices is false only for the releases that are known not to.
func addsCDIDevices(runtime, release string) bool {
	v, err := version.ParseGeneric(release)
	switch {
	case err != nil:
		return true
	case runtime == "containerd":
		return v.AtLeast(version.MajorMinor(2, 1)) || v.Major() == 1 && v.AtLeast(version.MustParseGeneric("1.7.30"))
	case runtime == "cri-o":
		return v.AtLeast(version.MajorMinor(1, 34))
	default:
		return true
	}
}

// Synchronize catches up with the containers that the runtime runs.
func (h *hooks) Synchronize(_ context.Context, sandboxes []*api.PodSandbox, containers []*api.Container) ([]*api.ContainerUpdate, error) {
	pods := map[string]*roster.Pod{}
	for _, sandbox := range sandboxes {
		pods[sandbox.Id] = h.podOf(sandbox)
	}
	var running []roster.Container
	for _, ctr := range containers {
		pod := pods[ctr.PodSandboxId]
		if pod == nil || ctr.State == api.ContainerState_CONTAINER_STOPPED {
			continue
		}
		c := containerOf(pod, ctr)
		running = append(running, c)
		if ctr.State == api.ContainerState_CONTAINER_RUNNING && h.lacksCards(c, ctr) {
			h.stop(c, ctr)
		}
	}
	h.Roster.SetRunning(running)
	h.once.Do(func() { close(h.synchronized) })
	return nil, nil
}

// CreateContainer makes the last check, and adds the cards.
func (h *hooks) CreateContainer(ctx context.Context, sandbox *api.PodSandbox, ctr *api.Container) (*api.ContainerAdjustment, []*api.ContainerUpdate, error) {
	pod := h.podOf(sandbox)
	if pod == nil {
		return nil, nil, nil
	}
	// The runtime goes on without a plugin that takes too long, so half of its patience must do.
	patience := api.DefaultPluginRequestTimeout
	if deadline, found := ctx.Deadline(); found {
		patience = min(patience, time.Until(deadline))
	}
	ctx, cancel := context.WithTimeout(ctx, patience/2)
	defer cancel()
	if err := h.Roster.Admit(ctx, roster.Container{Pod: pod, ID: ctr.Id, Name: ctr.Name}); err != nil {
		h.Report(roster.Incident{Pod: pod, Reason: roster.Refused, Message: fmt.Sprintf("Refused container %q: %v", ctr.Name, err)})
		return nil, nil, fmt.Errorf("gpuslice: %w", err)
	}
	if !pod.HasShare(ctr.Name) {
		return nil, nil, nil
	}
	adjustment := &api.ContainerAdjustment{}
	adjustment.AddEnv(cardsVariable, cardList(pod, ctr.Name))
	if h.CDIKind != "" {
		for _, grant := range pod.Allocation.Grants(ctr.Name) {
			adjustment.AddCDIDevice(&api.CDIDevice{Name: h.CDIKind + "=" + grant.UUID})
		}
	}
	return adjustment, nil, nil
}

// ValidateContainerAdjustment only shows that the agent is alive. The runtime
// passes over a plugin that has just died or hung, and counts it as present even
// for required-plugins. But it creates no container if a validator is silent.
func (h *hooks) ValidateContainerAdjustment(context.Context, *api.ValidateContainerAdjustmentRequest) error {
	return nil
}

// StartContainer comes after the container's cgroup is made, and before its program runs.
func (h *hooks) StartContainer(_ context.Context, sandbox *api.PodSandbox, ctr *api.Container) error {
	pod := h.podOf(sandbox)
	if pod == nil {
		return nil
	}
	c := containerOf(pod, ctr)
	if h.lacksCards(c, ctr) {
		h.reportMissing(c, "its start was refused")
		return errors.New("gpuslice: the container was created without its card while the node agent was away")
	}
	h.Limit(c, int(ctr.Pid))
	return nil
}

// PostStartContainer catches a container whose start was under way when the
// plugin connected, or whose runtime only logs a refusal.
func (h *hooks) PostStartContainer(_ context.Context, sandbox *api.PodSandbox, ctr *api.Container) error {
	if pod := h.podOf(sandbox); pod != nil {
		if c := containerOf(pod, ctr); h.lacksCards(c, ctr) {
			h.stop(c, ctr)
		}
	}
	return nil
}

// StopContainer releases what the container held.
func (h *hooks) StopContainer(ctx context.Context, sandbox *api.PodSandbox, ctr *api.Container) ([]*api.ContainerUpdate, error) {
	return nil, h.RemoveContainer(ctx, sandbox, ctr)
}

// RemoveContainer releases a container that never started.
func (h *hooks) RemoveContainer(_ context.Context, sandbox *api.PodSandbox, ctr *api.Container) error {
	h.Roster.Stopped(sandbox.GetUid(), ctr.GetId())
	return nil
}

// podOf returns a sandbox's pod, or nil if it has no share.
func (h *hooks) podOf(sandbox *api.PodSandbox) *roster.Pod {
	if pod := h.Roster.Pod(sandbox.GetUid()); pod != nil {
		return pod
	}
	return roster.NewPod(sandbox.GetUid(), sandbox.GetNamespace(), sandbox.GetName(), sandbox.GetAnnotations())
}

func containerOf(pod *roster.Pod, ctr *api.Container) roster.Container {
	admitted := slices.Contains(ctr.Env, cardsVariable+"="+cardList(pod, ctr.Name))
	return roster.Container{Pod: pod, ID: ctr.Id, Name: ctr.Name, Admitted: admitted}
}

func cardList(pod *roster.Pod, container string) string {
	var uuids []string
	for _, grant := range pod.Allocation.Grants(container) {
		uuids = append(uuids, grant.UUID)
	}
	return strings.Join(uuids, ",")
}

// lacksCards reports whether a share container was created while the plugin
// was away. One that is left from the Env hand-over has its cards all the same.
func (h *hooks) lacksCards(c roster.Container, ctr *api.Container) bool {
	return h.CDIKind != "" && c.Pod.HasShare(c.Name) && !c.Admitted &&
		!slices.Contains(ctr.Env, "NVIDIA_VISIBLE_DEVICES="+cardList(c.Pod, c.Name))
}

// stop ends a container that runs without its cards. Left alone it would fail obscurely, or crawl along on the CPU.
func (h *hooks) stop(c roster.Container, ctr *api.Container) {
	first, err := h.Cgroups.Find(int(ctr.Pid))
	if err == nil {
		defer first.Close()
		if err = cgroup.ErrGone; first.ContainerID == ctr.Id {
			err = first.Kill()
		}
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

func (h *hooks) reportMissing(c roster.Container, outcome string) {
	h.Report(roster.Incident{Pod: c.Pod, Reason: roster.CardMissing, Message: fmt.Sprintf(
		"Container %q was created without its card while the node agent was away, and %s; a restart gives it the card", c.Name, outcome)})
}
