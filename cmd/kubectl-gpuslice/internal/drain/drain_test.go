package drain

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/api/v1alpha1"
)

func TestFindCard(t *testing.T) {
	node := &v1alpha1.GPUNode{
		ObjectMeta: metav1.ObjectMeta{Name: "n"},
		Spec:       v1alpha1.GPUNodeSpec{CordonedCards: []string{"GPU-gone"}},
		Status:     v1alpha1.GPUNodeStatus{Cards: []v1alpha1.Card{{Index: 0, UUID: "GPU-a"}, {Index: 1, UUID: "GPU-b"}, {Index: 2}}},
	}
	for name, want := range map[string]string{
		"1": "GPU-b <nil>", "GPU-a": "GPU-a <nil>", "gpu-B": "GPU-b <nil>", "GPU-gone": "GPU-gone <nil>",
		"GPU-c": `no card "GPU-c": give the index or the UUID of one of 0 (GPU-a), 1 (GPU-b)`,
		"3":     `no card "3"`, "": `no card ""`, "2": "has never told its UUID",
	} {
		uuid, err := FindCard(node, name)
		if got := fmt.Sprint(uuid, " ", err); !strings.Contains(got, want) {
			t.Errorf("%q: got %s, want %s", name, got, want)
		}
	}
}

func TestACordonLeavesTheOthersAsTheyAre(t *testing.T) {
	var spec v1alpha1.GPUNodeSpec
	for _, step := range []struct {
		uuid            string
		cordon, changed bool
		want            []string
	}{
		{"a", true, true, []string{"a"}}, {"b", true, true, []string{"a", "b"}}, {"b", true, false, []string{"a", "b"}},
		{"a", false, true, []string{"b"}}, {"a", false, false, []string{"b"}},
	} {
		if changed := SetCordon(&spec, step.uuid, step.cordon); changed != step.changed || !slices.Equal(spec.CordonedCards, step.want) {
			t.Errorf("%+v: got %t and %v", step, changed, spec.CordonedCards)
		}
	}
}

func TestSelect(t *testing.T) {
	pod := func(name, uuid string, changes ...func(*corev1.Pod)) corev1.Pod {
		allocation, err := share.Allocation{Containers: []share.ContainerAllocation{{Name: "main", Cards: []share.Grant{{UUID: uuid, Use: share.Use{MemoryMiB: 1}}}}}}.Encode()
		if err != nil {
			t.Fatal(err)
		}
		p := corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{
				Namespace: "ns", Name: name, Annotations: map[string]string{share.AllocationAnnotation: allocation},
				OwnerReferences: []metav1.OwnerReference{{Kind: "ReplicaSet", Controller: new(true)}},
			},
			Spec: corev1.PodSpec{Containers: []corev1.Container{{Name: "main"}}},
		}
		for _, change := range changes {
			change(&p)
		}
		return p
	}
	bare := func(p *corev1.Pod) { p.OwnerReferences = nil }
	daemon := func(p *corev1.Pod) { p.OwnerReferences[0].Kind = "DaemonSet" }
	ended := func(p *corev1.Pod) { p.Status.Phase = corev1.PodSucceeded }
	terminating := func(p *corev1.Pod) { p.DeletionTimestamp = new(metav1.Now()) }
	scratch := func(p *corev1.Pod) {
		p.Spec.Volumes = []corev1.Volume{{VolumeSource: corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}}}}
	}
	for name, tc := range map[string]struct {
		other                 corev1.Pod
		options               Options
		leaving, ignored, err string
	}{
		"a pod on another card stays":    {other: pod("b", "GPU-1", bare), leaving: "ns/a"},
		"a pod with no share stays":      {other: corev1.Pod{}, leaving: "ns/a"},
		"a pod that has ended stays":     {other: pod("b", "GPU-0", bare, ended), leaving: "ns/a"},
		"one that is ending is awaited":  {other: pod("b", "GPU-0", bare, scratch, terminating), leaving: "ns/a, ns/b"},
		"a bare pod stops all":           {other: pod("b", "GPU-0", bare), err: "ns/b: use --force"},
		"unless forced":                  {other: pod("b", "GPU-0", bare), options: Options{Force: true}, leaving: "ns/a, ns/b"},
		"an emptyDir stops all":          {other: pod("b", "GPU-0", scratch), options: Options{Force: true}, err: "use --delete-emptydir-data"},
		"unless it is given up":          {other: pod("b", "GPU-0", scratch), options: Options{DeleteEmptyDirData: true}, leaving: "ns/a, ns/b"},
		"a DaemonSet's pod leaves":       {other: pod("b", "GPU-0", daemon), leaving: "ns/a, ns/b"},
		"unless DaemonSets are left out": {other: pod("b", "GPU-0", daemon), options: Options{IgnoreDaemonSets: true}, leaving: "ns/a", ignored: "ns/b"},
	} {
		t.Run(name, func(t *testing.T) {
			leaving, ignored, err := tc.options.Select([]corev1.Pod{pod("a", "GPU-0"), tc.other}, "GPU-0")
			if Names(leaving) != tc.leaving || Names(ignored) != tc.ignored || (err == nil) != (tc.err == "") || !strings.Contains(fmt.Sprint(err), tc.err) {
				t.Errorf("got %q, %q and %v", Names(leaving), Names(ignored), err)
			}
		})
	}
}
