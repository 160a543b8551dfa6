package share

import (
	"testing"

	resourcev1 "k8s.io/api/resource/v1"
)

func TestEachCardIsQualifiedUnlessTheRuntimeIsInLegacyMode(t *testing.T) {
	grants := []Grant{{UUID: "GPU-a"}, {UUID: "GPU-b"}}
	const bare = "devices.gpuslice.dev/main: GPU-a,GPU-b"
	for _, tc := range []struct {
		names       DeviceNames
		class, want string
	}{
		{DeviceNamesQualified, "nvidia", "qualified-devices.gpuslice.dev/main: runtime.nvidia.com/gpu=GPU-a,runtime.nvidia.com/gpu=GPU-b"},
		{DeviceNamesQualified, "nvidia-legacy", bare},
		{DeviceNamesUUID, "nvidia", bare},
		{"", "nvidia", bare},
	} {
		names := tc.names.For(tc.class)
		if got := names.Annotation("main") + ": " + names.List(grants); got != tc.want {
			t.Errorf("%q under %s: got %s, want %s", tc.names, tc.class, got, tc.want)
		}
	}
}

func TestOnlyTheNodesOwnCardsMakeTheDRADriverARival(t *testing.T) {
	devices := []resourcev1.Device{{Name: "gpu-0"}}
	for name, tc := range map[string]struct {
		spec resourcev1.ResourceSliceSpec
		want bool
	}{
		"its cards":         {resourcev1.ResourceSliceSpec{Driver: DRADriver, NodeName: new("n"), Devices: devices}, true},
		"another node's":    {resourcev1.ResourceSliceSpec{Driver: DRADriver, NodeName: new("other"), Devices: devices}, false},
		"no node's":         {resourcev1.ResourceSliceSpec{Driver: DRADriver, Devices: devices}, false},
		"an empty slice":    {resourcev1.ResourceSliceSpec{Driver: DRADriver, NodeName: new("n")}, false},
		"an NVLink channel": {resourcev1.ResourceSliceSpec{Driver: "compute-domain.nvidia.com", NodeName: new("n"), Devices: devices}, false},
	} {
		if _, got := DRADriverSlice("n", []resourcev1.ResourceSlice{{Spec: tc.spec}}); got != tc.want {
			t.Errorf("%s: got %v", name, got)
		}
	}
}
