package nri

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/containerd/nri/pkg/api"
	"k8s.io/apimachinery/pkg/util/version"

	"github.com/gpuslice/gpuslice/nodeagent/internal/gate"
	"github.com/gpuslice/gpuslice/nodeagent/internal/gate/launcher"
	"github.com/gpuslice/gpuslice/nodeagent/internal/podstore"
)

// noGateVariable says why a container that should have a gate has none. A later run of the agent reads it too.
const noGateVariable = "GPUSLICE_NO_GATE"

// attemptsWithRule is how often a container must fail to start before the gate's rule is blamed.
// One failure often has another cause, such as a restart of the kubelet.
const attemptsWithRule = 2

var errRuleRefused = errors.New("the container runtime did not start it with the gate's seccomp rule; " +
	"see the pod's Events, and check that NRI's default validator allows seccomp adjustments")

// containerRuntime is the other end of a connection.
type containerRuntime struct{ name, release string }

func (r containerRuntime) atLeast(name string, major, minor uint) bool {
	v, err := version.ParseGeneric(r.release)
	return err == nil && r.name == name && v.AtLeast(version.MajorMinor(major, minor))
}

// canTakeRule returns why the runtime cannot be given the gate's rule for a container, or nil.
func (r containerRuntime) canTakeRule(linux *api.LinuxContainer) error {
	profile := linux.GetSeccompProfile()
	unconfined := profile != nil && profile.ProfileType == api.SecurityProfile_UNCONFINED
	switch {
	case !r.atLeast("containerd", 2, 2) && !r.atLeast("cri-o", 1, 34):
		return fmt.Errorf("%s %s takes no seccomp rule through NRI", r.name, r.release)
	// An adjustment replaces the whole policy, so one that the runtime keeps to itself would be lost.
	case linux.GetSeccompPolicy() == nil && !unconfined && !r.atLeast("containerd", 2, 3):
		return fmt.Errorf("%s %s does not show its seccomp profile to NRI", r.name, r.release)
	}
	return nil
}

// addGate starts a gate for a container that should have one, adds its rule, and reports whether it did.
// A container that cannot have its gate runs without, and the gate's Status says why.
func (h *hooks) addGate(ctx context.Context, c podstore.Container, ctr *api.Container, adjustment *api.ContainerAdjustment) bool {
	if h.Gate == nil {
		return false
	}
	h.Gates.RemoveEarlier(gated(c))
	limits := h.Gate(c)
	if len(limits) == 0 {
		return false
	}
	policy, err := h.startGate(ctx, c, ctr, limits)
	if err != nil {
		h.Log.Info("A container gets no gate", "namespace", c.Pod.Namespace, "pod", c.Pod.Name, "container", c.Name, "cause", err.Error())
		h.Gates.Decline(gated(c), err.Error())
		adjustment.AddEnv(noGateVariable, err.Error())
		return false
	}
	adjustment.SetLinuxSeccompPolicy(policy)
	h.attempts.begin(c, h.Pods.Snapshot())
	return true
}

func (h *hooks) startGate(ctx context.Context, c podstore.Container, ctr *api.Container, limits []gate.Limit) (*api.LinuxSeccomp, error) {
	linux := ctr.GetLinux()
	if h.attempts.count(c) >= attemptsWithRule {
		h.attempts.forget(c)
		return nil, errRuleRefused
	}
	if err := cmp.Or(h.runtime.canTakeRule(linux), canBeResized(ctr)); err != nil {
		return nil, err
	}
	policy, err := withGate(linux.GetSeccompPolicy(), h.Gates.Socket(c.ID))
	if err != nil {
		return nil, err
	}
	ctx, cancel := withHookTimeout(ctx)
	defer cancel()
	if err := h.Gates.Start(ctx, gated(c), limits); err != nil {
		return nil, fmt.Errorf("its gate failed: %w", err)
	}
	return policy, nil
}

func gated(c podstore.Container) launcher.Container {
	return launcher.Container{ID: c.ID, PodUID: c.Pod.UID, Name: c.Name}
}

// recallNoGate learns why an earlier run of the agent gave a container no gate.
func (h *hooks) recallNoGate(c podstore.Container, ctr *api.Container) {
	for _, variable := range ctr.Env {
		// A pod can set the variable itself, so it counts only if there really is no gate.
		if why, found := strings.CutPrefix(variable, noGateVariable+"="); found && !slices.Contains(h.Gates.List(), c.ID) {
			h.Gates.Decline(gated(c), fmt.Sprintf("%.300s", why))
		}
	}
}
