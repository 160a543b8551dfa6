package nri

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/containerd/nri/pkg/api"
	"k8s.io/apimachinery/pkg/util/version"

	"github.com/gpuslice/gpuslice/nodeagent/internal/podstore"
)

// hooks answers the runtime on one connection.
type hooks struct {
	Config
	synchronized chan struct{}
	once         sync.Once
	end          context.CancelCauseFunc
	runtime      containerRuntime
	attempts     attempts
	// limitFailures holds the containers for which the driver has taken no limit. They get none when they restart.
	limitFailures attempts
}

// Configure refuses a runtime that would silently drop the cards.
func (h *hooks) Configure(_ context.Context, _, runtime, release string) (api.EventMask, error) {
	if h.CDIKind != "" && !addsCDIDevices(runtime, release) {
		err := fmt.Errorf("%s %s cannot add CDI devices through NRI", runtime, release)
		h.end(err)
		return 0, err
	}
	h.runtime = containerRuntime{runtime, release}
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
	pods := map[string]*podstore.Pod{}
	for _, sandbox := range sandboxes {
		pods[sandbox.Id] = h.podOf(sandbox)
	}
	var running []podstore.Container
	for _, ctr := range containers {
		pod := pods[ctr.PodSandboxId]
		if pod == nil || ctr.State == api.ContainerState_CONTAINER_STOPPED {
			continue
		}
		c := containerOf(pod, ctr)
		running = append(running, c)
		h.recallNoGate(c, ctr)
		if ctr.State == api.ContainerState_CONTAINER_RUNNING && h.lacksCards(c, ctr) {
			h.stop(c, ctr)
		}
	}
	h.Pods.SetRunning(running)
	h.Gates.Sweep(func(id string) bool {
		return slices.ContainsFunc(running, func(c podstore.Container) bool { return c.ID == id })
	})
	h.once.Do(func() { close(h.synchronized) })
	return nil, nil
}

// withHookTimeout gives a hook half of the runtime's timeout. The runtime
// disconnects a plugin that passes it, which would affect every card.
func withHookTimeout(ctx context.Context) (context.Context, context.CancelFunc) {
	timeout := api.DefaultPluginRequestTimeout
	if deadline, found := ctx.Deadline(); found {
		timeout = min(timeout, time.Until(deadline))
	}
	return context.WithTimeout(ctx, timeout/2)
}

// CreateContainer admits the container, and adds its cards and its gate.
func (h *hooks) CreateContainer(ctx context.Context, sandbox *api.PodSandbox, ctr *api.Container) (*api.ContainerAdjustment, []*api.ContainerUpdate, error) {
	pod := h.podOf(sandbox)
	if pod == nil {
		return nil, nil, nil
	}
	c := podstore.Container{Pod: pod, ID: ctr.Id, Name: ctr.Name}
	admitting, cancel := withHookTimeout(ctx)
	defer cancel()
	if err := h.Pods.Admit(admitting, c); err != nil {
		h.Report(podstore.Incident{Pod: pod, Reason: podstore.Refused, Message: fmt.Sprintf("Refused container %q: %v", ctr.Name, err)})
		return nil, nil, fmt.Errorf("gpuslice: %w", err)
	}
	if !pod.HasShare(ctr.Name) {
		return nil, nil, nil
	}
	adjustment := &api.ContainerAdjustment{}
	h.addCards(c, sandbox, ctr, adjustment)
	h.correctFraction(c, ctr, h.addGate(ctx, c, ctr, adjustment), adjustment)
	return adjustment, nil, nil
}

// ValidateContainerAdjustment accepts everything. If the agent has just crashed or
// hung, the runtime skips it, even as a required plugin, and creates the container
// without its card. But it creates no container if a validator does not answer.
func (h *hooks) ValidateContainerAdjustment(context.Context, *api.ValidateContainerAdjustmentRequest) error {
	return nil
}

// StartContainer comes after the container's cgroup is made, and before its program runs.
func (h *hooks) StartContainer(ctx context.Context, sandbox *api.PodSandbox, ctr *api.Container) error {
	pod := h.podOf(sandbox)
	if pod == nil || !pod.HasShare(ctr.Name) {
		return nil
	}
	c := containerOf(pod, ctr)
	h.attempts.forget(c)
	if h.lacksCards(c, ctr) {
		h.reportMissing(c, "its start was refused")
		return errors.New("gpuslice: the container was created without its card while the node agent was away")
	}
	h.CheckDevices(c, int(ctr.Pid))
	if h.limitFailures.has(c) {
		return nil
	}
	first, err := h.Cgroups.FindFirst(ctr.Id, int(ctr.Pid))
	if err != nil {
		h.Log.Error(err, "Cannot find the cgroup for the driver's limit", "namespace", pod.Namespace, "pod", pod.Name, "container", c.Name)
		return nil
	}
	defer first.Close()
	ctx, cancel := withHookTimeout(ctx)
	defer cancel()
	if !h.SetLimits(ctx, c, first.LimitDir) {
		return h.withoutLimit(c, ctr)
	}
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
	h.Pods.Stopped(sandbox.GetUid(), ctr.GetId())
	h.Gates.Remove(ctr.GetId())
	return nil
}

// podOf returns a sandbox's pod, or nil if it has no share.
func (h *hooks) podOf(sandbox *api.PodSandbox) *podstore.Pod {
	if pod := h.Pods.Snapshot().Pod(sandbox.GetUid()); pod != nil {
		return pod
	}
	return podstore.NewPod(sandbox.GetUid(), sandbox.GetNamespace(), sandbox.GetName(), sandbox.GetAnnotations())
}

func containerOf(pod *podstore.Pod, ctr *api.Container) podstore.Container {
	admitted := slices.Contains(ctr.Env, cardsVariable+"="+cardList(pod, ctr.Name))
	return podstore.Container{Pod: pod, ID: ctr.Id, Name: ctr.Name, Admitted: admitted}
}
