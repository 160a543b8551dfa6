package doctor

import (
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/cmd/kubectl-gpuslice/internal/cluster"
)

func TestAPodWhoseRecordsDoNotFitOrCannotBeReadIsNamed(t *testing.T) {
	limits, err := share.Limits{Containers: []share.ContainerLimits{{Name: "main", Share: share.Share{Cards: 1, MemoryMiB: 1}}}}.Encode()
	if err != nil {
		t.Fatal(err)
	}
	nearlyFull := strings.Repeat("x", 256<<10-500)
	for name, tc := range map[string]struct{ node, key, value, want string }{
		"waiting with room":    {key: "note", value: "short"},
		"waiting with no room": {key: "note", value: nearlyFull, want: "team/pod leave no room"},
		"bound and in bounds":  {node: "n", key: "note", value: nearlyFull},
		"bound and too large":  {node: "n", key: "note", value: nearlyFull + nearlyFull, want: "team/pod are larger"},
		"unreadable":           {node: "n", key: share.AllocationAnnotation, value: "{", want: "team/pod cannot be read"},
	} {
		t.Run(name, func(t *testing.T) {
			pod := corev1.Pod{
				ObjectMeta: metav1.ObjectMeta{Namespace: "team", Name: "pod", Annotations: map[string]string{share.LimitsAnnotation: limits, tc.key: tc.value}},
				Spec:       corev1.PodSpec{NodeName: tc.node},
			}
			var found findings
			checkRecords(state{Snapshot: &cluster.Snapshot{Pods: []corev1.Pod{pod}}}, &found)
			if len(found) != min(len(tc.want), 1) || tc.want != "" && !strings.Contains(found[0].Problem, tc.want) {
				t.Errorf("found %v, want %q", found, tc.want)
			}
		})
	}
}
