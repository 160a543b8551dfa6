package nri

import (
	"testing"

	"github.com/containerd/nri/pkg/api"
)

func TestRuntimesThatDropCDIDevicesAreKnown(t *testing.T) {
	for runtime, releases := range map[string]map[string]bool{
		"containerd": {"1.7.29": false, "v1.7.30": true, "v2.0.7": false, "v2.1.0": true, "2.3.7+unknown": true, "v2.1.4-k3s1": true, "": true},
		"cri-o":      {"1.33.5": false, "1.34.0": true},
		"another":    {"0.1": true},
	} {
		for release, want := range releases {
			if got := addsCDIDevices(runtime, release); got != want {
				t.Errorf("%s %q: got %v, want %v", runtime, release, got, want)
			}
		}
	}
}

func TestOnlyRuntimesWithValidatorsAreOfferedOne(t *testing.T) {
	for _, tc := range []struct {
		cdiKind, runtime, release string
		want                      bool
	}{
		{"nvidia.com/gpu", "containerd", "v2.2.0", true},
		{"nvidia.com/gpu", "cri-o", "1.34.1", true},
		{"nvidia.com/gpu", "containerd", "v2.1.4", false},
		{"nvidia.com/gpu", "containerd", "", false},
		{"nvidia.com/gpu", "another", "9.0", false},
		{"", "containerd", "v2.2.0", false},
	} {
		h := &hooks{Config: Config{CDIKind: tc.cdiKind}}
		events, err := h.Configure(t.Context(), "", tc.runtime, tc.release)
		if err != nil || !events.IsSet(api.Event_CREATE_CONTAINER) || events.IsSet(api.Event_VALIDATE_CONTAINER_ADJUSTMENT) != tc.want {
			t.Errorf("%+v: got %s and %v", tc, events.PrettyString(), err)
		}
	}
}
