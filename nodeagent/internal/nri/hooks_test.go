package nri

import (
	"errors"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/containerd/nri/pkg/api"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/nodeagent/internal/cgroup"
	"github.com/gpuslice/gpuslice/nodeagent/internal/gate/launcher"
	"github.com/gpuslice/gpuslice/nodeagent/internal/podstore"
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

// node is the hooks on a node with one card of 1000 MiB, and the incidents that they report.
type node struct {
	*hooks
	reasons []podstore.Reason
}

func newNode(t *testing.T) *node {
	n := &node{}
	n.hooks = &hooks{synchronized: make(chan struct{}), Config: Config{
		CDIKind: "nvidia.com/gpu", Pods: podstore.New(), Cgroups: cgroup.Open(t.TempDir()),
		CheckDevices: func(podstore.Container, int) {},
		Gates:        launcher.New(launcher.Config{Dir: t.TempDir()}),
		Report:       func(i podstore.Incident) { n.reasons = append(n.reasons, i.Reason) },
	}}
	n.Pods.SetCard("GPU-0", 1000)
	return n
}

// sandbox returns a pod whose container "main" has 600 MiB of the card.
func sandbox(name string) *api.PodSandbox {
	limits, _ := share.Limits{Containers: []share.ContainerLimits{{Name: "main", Share: share.Share{Cards: 1, MemoryMiB: 600}}}}.Encode()
	allocation, _ := share.Allocation{Containers: []share.ContainerAllocation{{Name: "main", Cards: []share.Grant{{UUID: "GPU-0", Use: share.Use{MemoryMiB: 600}}}}}}.Encode()
	return &api.PodSandbox{Id: name, Uid: name, Annotations: map[string]string{share.LimitsAnnotation: limits, share.AllocationAnnotation: allocation}}
}

func TestAContainerGetsItsCardOnlyWhileThereIsRoom(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := newNode(t)
		first, second := &api.Container{Id: "first", Name: "main"}, &api.Container{Id: "second", Name: "main"}
		start := time.Now()
		got, _, err := n.CreateContainer(t.Context(), sandbox("a"), first)
		if err != nil || got.CDIDevices[0].Name != "nvidia.com/gpu=GPU-0" || got.Env[0].Value != "GPU-0" {
			t.Fatalf("got %v and %v", got, err)
		}
		if took := time.Since(start); took >= api.DefaultPluginRequestTimeout {
			t.Errorf("waited %v for the API server, which is past the runtime's timeout", took)
		}
		if got, _, err := n.CreateContainer(t.Context(), sandbox("a"), &api.Container{Id: "sidecar", Name: "proxy"}); got != nil || err != nil {
			t.Errorf("a sidecar got %v and %v", got, err)
		}
		if _, _, err := n.CreateContainer(t.Context(), sandbox("b"), second); err == nil || !slices.Equal(n.reasons, []podstore.Reason{podstore.Refused}) {
			t.Errorf("on a full card: %v, and the incidents %v", err, n.reasons)
		}
		_, stopErr := n.StopContainer(t.Context(), sandbox("a"), first)
		if _, _, err := n.CreateContainer(t.Context(), sandbox("b"), second); err != nil || stopErr != nil {
			t.Errorf("after the first has stopped: %v and %v", stopErr, err)
		}
	})
}

func TestAContainerCreatedWithoutItsCardIsFoundByEveryHook(t *testing.T) {
	for env, missing := range map[string]bool{
		"GPUSLICE_CARDS=GPU-0": false, "NVIDIA_VISIBLE_DEVICES=GPU-0": false, "NVIDIA_VISIBLE_DEVICES=runtime.nvidia.com/gpu=GPU-0": false,
		"GPUSLICE_CARDS=GPU-1": true, "NVIDIA_VISIBLE_DEVICES=runtime.nvidia.com/gpu=GPU-1": true, "A=b": true,
	} {
		n, pod := newNode(t), sandbox("a")
		ctr := &api.Container{Id: "id", PodSandboxId: pod.Id, Name: "main", Env: []string{env}, State: api.ContainerState_CONTAINER_RUNNING}
		_, err := n.Synchronize(t.Context(), []*api.PodSandbox{pod}, []*api.Container{ctr})
		if err := errors.Join(err, n.PostStartContainer(t.Context(), pod, ctr)); err != nil {
			t.Fatal(err)
		}
		var want []podstore.Reason
		if missing {
			want = slices.Repeat([]podstore.Reason{podstore.CardMissing}, 3)
		}
		if err := n.StartContainer(t.Context(), pod, ctr); (err != nil) != missing || !slices.Equal(n.reasons, want) {
			t.Errorf("%s: the start gives %v, and the incidents are %v", env, err, n.reasons)
		}
	}
}
