package cluster

import (
	"context"
	"encoding/json"
	"errors"
	"slices"

	corev1 "k8s.io/api/core/v1"
	nodev1 "k8s.io/api/node/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/version"
)

// Platform is what gpuslice is installed on.
type Platform struct {
	// Version is the API server's.
	Version *version.Version
	// Operator is nil if there is no GPU Operator, or the user may not see it.
	Operator *Operator
}

// Operator is the part of the GPU Operator's ClusterPolicy that matters to shares.
type Operator struct {
	CDI struct {
		Switch
		NRIPluginEnabled bool
	}
	DevicePlugin Switch
	Toolkit      Switch
	Driver       struct {
		Switch
		UseNvidiaDriverCRD bool
		UpgradePolicy      struct{ AutoUpgrade bool }
		Manager            struct{ Env Env }
	}
	// The validator's version is the operator's own.
	Validator struct{ Version string }
}

// Switch turns a part of the operator on or off.
type Switch struct{ Enabled *bool }

// On is true by default.
func (s Switch) On() bool { return s.Enabled == nil || *s.Enabled }

// Env is a container's variables.
type Env []corev1.EnvVar

// Has reports whether a variable has that value.
func (e Env) Has(name, value string) bool {
	return slices.ContainsFunc(e, func(v corev1.EnvVar) bool { return v.Name == name && v.Value == value })
}

// Preinstall is what a cluster without gpuslice says about itself.
type Preinstall struct {
	Platform
	Nodes          corev1.NodeList
	RuntimeClasses nodev1.RuntimeClassList
}

// Preinstall reads every node, and what runs NVIDIA's software on them.
func (c *Client) Preinstall(ctx context.Context) (*Preinstall, error) {
	s := &Preinstall{}
	return s, errors.Join(c.readPlatform(ctx, &s.Platform), c.client.List(ctx, &s.Nodes), c.client.List(ctx, &s.RuntimeClasses))
}

func (c *Client) readPlatform(ctx context.Context, p *Platform) error {
	server, err := c.clientset.Discovery().ServerVersion()
	if err != nil {
		return err
	}
	if p.Version, err = version.ParseGeneric(server.GitVersion); err != nil {
		return err
	}
	body, err := c.clientset.Discovery().RESTClient().Get().AbsPath("/apis/nvidia.com/v1/clusterpolicies").DoRaw(ctx)
	if apierrors.IsNotFound(err) || apierrors.IsForbidden(err) {
		return nil
	} else if err != nil {
		return err
	}
	var policies struct{ Items []struct{ Spec Operator } }
	if err := json.Unmarshal(body, &policies); err != nil || len(policies.Items) == 0 {
		return err
	}
	// The operator obeys only one.
	p.Operator = &policies.Items[0].Spec
	return nil
}
