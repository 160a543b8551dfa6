package report

import (
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/cmd/kubectl-gpuslice/internal/cluster"
)

func TestTopAndWhySetEachLimitAgainstItsUse(t *testing.T) {
	s := &cluster.Snapshot{Quotas: []v1alpha1.GPUQuota{{
		ObjectMeta: metav1.ObjectMeta{Namespace: "team", Name: "research"},
		Spec:       v1alpha1.CardAmounts{Cards: "2500m", Models: []v1alpha1.ModelAmount{{Model: "A100", Cards: "1"}}},
		Status:     v1alpha1.GPUQuotaStatus{Used: v1alpha1.CardAmounts{Cards: "1.25"}, WaitingPods: 3},
	}}}
	var top, why strings.Builder
	Top{Quotas: Quotas(s)}.Print(&top)
	const want = "NAMESPACE QUOTA MODEL CARDS BOOKED/ALLOWED WAITING team research all ░░░░░░······ 1.25/2.5 3 team research A100 ············ ?/1 3"
	if diff := cmp.Diff(want, strings.Join(strings.Fields(top.String()), " ")); diff != "" {
		t.Errorf("top (-want +got):\n%s", diff)
	}

	limits, err := share.Limits{Containers: []share.ContainerLimits{{Name: "main", Share: share.Share{Cards: 1, MemoryMiB: 1}}}}.Encode()
	if err != nil {
		t.Fatal(err)
	}
	Explain(s, &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "team", Annotations: map[string]string{share.LimitsAnnotation: limits}}}, nil).Print(&why)
	if !strings.Contains(why.String(), "Quotas:\n  research: the namespace holds 1.25 of its 2.5 cards\n  research: the namespace holds ? of its 1 A100 cards\n") {
		t.Errorf("why says:\n%s", &why)
	}
}
