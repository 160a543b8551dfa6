package ledger

import (
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/api/v1alpha1"
)

func TestOnlyAPodThatWillBeReplacedIsEvictedFromALostCard(t *testing.T) {
	lostAt := time.Unix(1000, 0)
	type state struct {
		*corev1.Pod
		card *v1alpha1.Card
		by   *time.Time
	}
	for name, tc := range map[string]struct {
		change   func(state)
		stranded bool
	}{
		"its card is lost":            {func(state) {}, true},
		"its card has gone":           {func(s state) { s.card.UUID, s.card.State = "GPU-b", v1alpha1.CardReady }, true},
		"the time has not passed":     {func(s state) { *s.by = lostAt.Add(-time.Second) }, false},
		"it has no controller":        {func(s state) { s.OwnerReferences[0].Controller = nil }, false},
		"it is already being ended":   {func(s state) { s.DeletionTimestamp = &metav1.Time{} }, false},
		"the card is only unhealthy":  {func(s state) { s.Status.Conditions = nil }, false},
		"the agent has taken it back": {func(s state) { s.Status.Conditions[0].Status = corev1.ConditionFalse }, false},
		"the card has returned":       {func(s state) { s.card.State = v1alpha1.CardReady }, false},
	} {
		t.Run(name, func(t *testing.T) {
			allocation, err := share.Allocation{Containers: []share.ContainerAllocation{{Name: "main", Cards: []share.Grant{{UUID: "GPU-a", Use: share.Use{MemoryMiB: 1}}}}}}.Encode()
			if err != nil {
				t.Fatal(err)
			}
			pod := &corev1.Pod{
				ObjectMeta: metav1.ObjectMeta{
					UID: "pod", Annotations: map[string]string{share.AllocationAnnotation: allocation},
					OwnerReferences: []metav1.OwnerReference{{Kind: "ReplicaSet", Controller: new(true)}},
				},
				Spec:   corev1.PodSpec{NodeName: "node", Containers: []corev1.Container{{Name: "main"}}},
				Status: corev1.PodStatus{Conditions: []corev1.PodCondition{{Type: share.ConditionCardLost, Status: corev1.ConditionTrue, LastTransitionTime: metav1.NewTime(lostAt)}}},
			}
			node := &v1alpha1.GPUNode{ObjectMeta: metav1.ObjectMeta{Name: "node"}}
			node.Status.Cards = []v1alpha1.Card{{UUID: "GPU-a", State: v1alpha1.CardUnhealthy}}
			by := lostAt
			tc.change(state{pod, &node.Status.Cards[0], &by})

			l := New()
			l.SetInventory(NewInventory(node))
			l.SetPod(NewPod(pod))
			if got := l.Snapshot().Node("node").Stranded(by); (len(got) == 1) != tc.stranded {
				t.Errorf("%d pods are stranded, want one: %v", len(got), tc.stranded)
			}
		})
	}
}
