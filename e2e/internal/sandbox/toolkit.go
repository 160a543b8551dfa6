package sandbox

import (
	"context"
	"os"

	resourcev1 "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuslice/gpuslice/api/share"
)

// CDISpec is the node's spec of the kind nvidia.com/gpu, which a node under the GPU Operator lacks.
const CDISpec = "/var/run/cdi/nvidia.yaml"

const (
	toolkitConfig  = "/etc/nvidia-container-runtime/config.toml"
	managementKind = "management.nvidia.com"
)

// setUpToolkit configures NVIDIA's runtime as GPU Operator 26.7 does by default,
// and writes the operator's CDI spec and that of a toolkit on the host.
func (s *Sandbox) setUpToolkit(ctx context.Context) error {
	if err := os.Symlink(s.Program("fakegpu"), s.runc()); err != nil {
		return err
	}
	err := s.ConfigureToolkit(ctx,
		"accept-nvidia-visible-devices-envvar-when-unprivileged=true",
		"nvidia-container-cli.root="+s.DriverRoot(),
		"nvidia-container-runtime.mode=cdi",
		"nvidia-container-runtime.modes.cdi.default-kind="+managementKind+"/gpu",
		"nvidia-container-runtime.runtimes="+s.runc(),
		"nvidia-ctk.path="+s.Program("nvidia-ctk"))
	if err != nil {
		return err
	}
	if err := s.awaitDriver(ctx); err != nil {
		return err
	}
	if err := s.generateCDISpec(ctx, "/var/run/cdi/management.yaml", "--mode=management", "--vendor="+managementKind); err != nil {
		return err
	}
	return s.GenerateCDISpec(ctx)
}

// runc is the program that containerd and NVIDIA's runtime take for runc: see fakegpu.
func (s *Sandbox) runc() string { return s.file("fakegpu-runc") }

// ConfigureToolkit changes settings of NVIDIA's runtime, each written as key=value.
func (s *Sandbox) ConfigureToolkit(ctx context.Context, settings ...string) error {
	args := []string{"config", "--config-file=" + toolkitConfig, "--in-place"}
	for _, setting := range settings {
		args = append(args, "--set="+setting)
	}
	_, err := s.Exec(ctx, "nvidia-ctk", args...)
	return err
}

// GenerateCDISpec writes CDISpec for the cards that the driver has now.
func (s *Sandbox) GenerateCDISpec(ctx context.Context) error { return s.generateCDISpec(ctx, CDISpec) }

func (s *Sandbox) generateCDISpec(ctx context.Context, file string, args ...string) error {
	_, err := s.Exec(ctx, "nvidia-ctk", append([]string{
		"cdi", "generate", "--output=" + file, "--driver-root=" + s.DriverRoot(), "--nvidia-cdi-hook-path=" + s.Program("nvidia-ctk"),
	}, args...)...)
	return err
}

// DRASlice returns a ResourceSlice in which NVIDIA's DRA driver offers a card of the node.
func DRASlice(node string) *resourcev1.ResourceSlice {
	return &resourcev1.ResourceSlice{ObjectMeta: metav1.ObjectMeta{Name: node + "-gpus"}, Spec: resourcev1.ResourceSliceSpec{
		Driver: share.DRADriver, NodeName: &node, Pool: resourcev1.ResourcePool{Name: node, ResourceSliceCount: 1}, Devices: []resourcev1.Device{{Name: "gpu-0"}},
	}}
}
