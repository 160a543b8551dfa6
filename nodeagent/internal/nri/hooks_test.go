package nri

import "testing"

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
