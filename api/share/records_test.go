package share

import (
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"

	"github.com/gpuslice/gpuslice/api/v1alpha1"
)

// The texts in these tests stand on users' running pods. Every later release must read them.

func TestStoredLimitsOpenWhole(t *testing.T) {
	const stored = `{"version":1,"containers":[{"name":"a","cards":2,"memoryFraction":"1/3","compute":"1/3"},{"name":"b","cards":1,"memoryMiB":8192}],` +
		`"models":["T4"],"ceiling":{"memoryMiB":20480,"memoryFraction":"1/2","models":["T4","L4"]},"enforcement":{"memory":"Warn","compute":"Throttle"}}`
	want := &Limits{
		Containers: []ContainerLimits{
			{Name: "a", Share: Share{Cards: 2, MemoryFraction: Fraction{1, 3}, Compute: Fraction{1, 3}}},
			{Name: "b", Share: Share{Cards: 1, MemoryMiB: 8192}},
		},
		Models:      []string{"T4"},
		Ceiling:     Ceiling{MemoryMiB: 20480, MemoryFraction: Fraction{1, 2}, Models: []string{"T4", "L4"}},
		Enforcement: v1alpha1.Enforcement{Memory: v1alpha1.MemoryWarn, Compute: v1alpha1.ComputeThrottle},
	}
	got, err := LimitsOf(map[string]string{LimitsAnnotation: stored})
	if diff := cmp.Diff(want, got, cmp.AllowUnexported(Fraction{})); err != nil || diff != "" {
		t.Errorf("error %v, limits (-want +got):\n%s", err, diff)
	}
	if text, err := want.Encode(); err != nil || text != stored {
		t.Errorf("encoded as %s, %v", text, err)
	}
}

func TestStoredAllocationOpensWhole(t *testing.T) {
	const stored = `{"version":1,"containers":[{"name":"a","cards":[{"uuid":"GPU-1","memoryMiB":3727,"computeMilli":250},{"uuid":"GPU-2","memoryMiB":1}]}]}`
	want := &Allocation{Containers: []ContainerAllocation{{Name: "a", Cards: []Grant{{"GPU-1", Use{3727, 250}}, {"GPU-2", Use{1, 0}}}}}}
	got, err := AllocationOf(map[string]string{AllocationAnnotation: stored})
	if diff := cmp.Diff(want, got); err != nil || diff != "" {
		t.Errorf("error %v, allocation (-want +got):\n%s", err, diff)
	}
	if text, err := want.Encode(); err != nil || text != stored {
		t.Errorf("encoded as %s, %v", text, err)
	}
}

func TestAStoredChoiceOfCardsOpensWhole(t *testing.T) {
	const stored = `{"version":1,"containers":[{"name":"a","cards":1,"memoryMiB":1}],"excludeModels":["T4"],"preferModels":["A100","L4"],` +
		`"sameCard":true,"cardAntiAffinity":"preferred","ceiling":{"excludeModels":["H100"]}}`
	limits, err := LimitsOf(map[string]string{LimitsAnnotation: stored})
	if err != nil {
		t.Fatal(err)
	}
	if text, err := limits.Encode(); err != nil || text != stored {
		t.Errorf("encoded as %s, %v", text, err)
	}
}

func TestAStoredDryRunOpensWhole(t *testing.T) {
	const stored = `{"version":1,"policies":{"p":2},"containers":1,"gpu":true,"refusals":["a"],"changes":["b"],"warnings":["c"],"truncated":true}`
	record, err := DryRunOf(map[string]string{DryRunAnnotation: stored})
	if err != nil {
		t.Fatal(err)
	}
	if text, err := record.Encode(); err != nil || text != stored {
		t.Errorf("encoded as %s, %v", text, err)
	}
}

func TestDamagedRecordsAreRefusedByName(t *testing.T) {
	for name, tc := range map[string]struct{ key, text, want string }{
		"a later version":    {LimitsAnnotation, `{"version":2}`, "version is 2"},
		"no containers":      {LimitsAnnotation, `{"version":1}`, "containers is empty"},
		"no memory":          {LimitsAnnotation, `{"version":1,"containers":[{"name":"a","cards":1}]}`, "exactly one of"},
		"more than a card":   {LimitsAnnotation, `{"version":1,"containers":[{"name":"a","cards":1,"memoryFraction":"3/2"}]}`, "between 0 and 1"},
		"negative memory":    {AllocationAnnotation, `{"version":1,"containers":[{"name":"a","cards":[{"uuid":"u","memoryMiB":-1}]}]}`, "memoryMiB is -1"},
		"one card twice":     {AllocationAnnotation, `{"version":1,"containers":[{"name":"a","cards":[{"uuid":"u"},{"uuid":"u"}]}]}`, "repeated"},
		"something not JSON": {AllocationAnnotation, `GPU-1`, "invalid character"},
	} {
		t.Run(name, func(t *testing.T) {
			annotations := map[string]string{tc.key: tc.text}
			_, err := LimitsOf(annotations)
			if err == nil {
				_, err = AllocationOf(annotations)
			}
			if err == nil || !strings.Contains(err.Error(), tc.key) || !strings.Contains(err.Error(), tc.want) {
				t.Errorf("got %v, want an error with %s and %q", err, tc.key, tc.want)
			}
		})
	}
}

func TestBookedCountsInitContainersByTheirPeak(t *testing.T) {
	on := func(name string, mib int64) ContainerAllocation {
		return ContainerAllocation{Name: name, Cards: []Grant{{"card", Use{MemoryMiB: mib}}}}
	}
	allocation := Allocation{Containers: []ContainerAllocation{on("init", 10), on("other-init", 9), on("sidecar", 3), on("app", 8)}}
	sidecar := corev1.Container{Name: "sidecar", RestartPolicy: new(corev1.ContainerRestartPolicyAlways)}
	for name, tc := range map[string]struct {
		inits []corev1.Container
		want  int64
	}{
		"init containers run one at a time":      {[]corev1.Container{{Name: "init"}, {Name: "other-init"}}, 10},
		"a sidecar adds to the app":              {[]corev1.Container{{Name: "init"}, sidecar}, 11},
		"a sidecar adds to later init container": {[]corev1.Container{sidecar, {Name: "init"}}, 13},
	} {
		spec := &corev1.PodSpec{InitContainers: tc.inits, Containers: []corev1.Container{{Name: "app"}}}
		if got := allocation.Booked(spec)["card"].MemoryMiB; got != tc.want {
			t.Errorf("%s: booked %d MiB, want %d", name, got, tc.want)
		}
	}
}

func TestModelsMatchByWholeWord(t *testing.T) {
	for _, tc := range []struct {
		model, product string
		want           bool
	}{
		{"A10", "NVIDIA A10", true},
		{"A10", "NVIDIA A100-SXM4-80GB", false},
		{"a100 80gb", "NVIDIA A100-SXM4-80GB", true},
		{"A100-40GB", "NVIDIA A100-SXM4-80GB", false},
		{"-", "Tesla T4", false},
	} {
		if got := MatchesModel([]string{tc.model}, tc.product); got != tc.want {
			t.Errorf("%q matches %q: %t, want %t", tc.model, tc.product, got, tc.want)
		}
	}
}
