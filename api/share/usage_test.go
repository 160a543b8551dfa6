package share

import (
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
)

// This text stands on users' running pods. Every later release must read it.
func TestStoredUsageOpensWhole(t *testing.T) {
	const stored = `{"version":1,"since":"2026-01-02T03:04:05Z","containers":[{"name":"a","cards":[` +
		`{"uuid":"GPU-1","peakMemoryMiB":2048,"compute":{"percent":0,"peakPercent":30}},{"uuid":"GPU-2","peakMemoryMiB":0}],` +
		`"kills":1,"refusals":2,"throttledPercent":3,"throttledSeconds":4}]}`
	want := &Usage{Since: time.Date(2026, 1, 2, 3, 4, 5, 0, time.UTC), Containers: []ContainerUsage{{
		Name: "a", Cards: []CardUsage{{UUID: "GPU-1", PeakMemoryMiB: 2048, Compute: &ComputeUsage{PeakPercent: 30}}, {UUID: "GPU-2"}},
		Kills: 1, Refusals: 2, ThrottledPercent: 3, ThrottledSeconds: 4,
	}}}
	got, err := UsageOf([]corev1.PodCondition{{Type: corev1.PodReady}, {Type: ConditionUsage, Message: stored}})
	if diff := cmp.Diff(want, got); err != nil || diff != "" {
		t.Errorf("error %v, usage (-want +got):\n%s", err, diff)
	}
	if text, err := want.Encode(); err != nil || text != stored {
		t.Errorf("encoded as %s, %v", text, err)
	}
}

func TestDamagedUsageIsRefusedByName(t *testing.T) {
	for text, want := range map[string]string{
		`{"version":2}`: "version is 2",
		`{"version":1,"containers":[{"name":"a","cards":[{"peakMemoryMiB":-1}]}]}`: "peakMemoryMiB is -1",
	} {
		_, err := UsageOf([]corev1.PodCondition{{Type: ConditionUsage, Message: text}})
		if err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), string(ConditionUsage)) {
			t.Errorf("%s: got %v, want %q", text, err, want)
		}
	}
}
