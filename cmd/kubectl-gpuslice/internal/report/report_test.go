package report

import (
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/cmd/kubectl-gpuslice/internal/survey"
)

func TestRoomNamesTheCardThatDecides(t *testing.T) {
	card := func(node string, index int32, model string, bookedMiB int64, withheld string) survey.Card {
		return survey.Card{Card: v1alpha1.Card{Index: index, Model: model, UsableMemoryMiB: 10000}, Node: node, Booked: share.Use{MemoryMiB: bookedMiB}, Withheld: withheld}
	}
	cards := []survey.Card{
		card("a", 0, "Tesla T4", 2000, ""), card("a", 1, "Tesla T4", 12000, ""), card("a", 2, "Tesla T4", 0, "Cordoned"),
		card("b", 0, "NVIDIA L4", 5000, ""), card("b", 1, "NVIDIA L4", 4000, ""),
	}
	for name, tc := range map[string]struct {
		share  share.Share
		models []string
		want   []string
	}{
		"a cordoned card is no room": {share.Share{Cards: 1, MemoryMiB: 9000}, nil, []string{
			"main: the largest free share is 8000 MiB and 100% compute, on card 0 (Tesla T4) of node a", "  that is short by 1000 MiB and 0% compute"}},
		"two cards must be on one node": {share.Share{Cards: 2, MemoryMiB: 5500}, nil, []string{
			"main: the largest free share is 5000 MiB and 100% compute, on card 0 (NVIDIA L4) of node b", "  that is short by 500 MiB and 0% compute"}},
		"only accepted models count": {share.Share{Cards: 1, MemoryMiB: 1000}, []string{"L4"}, []string{
			"main: the largest free share is 6000 MiB and 100% compute, on card 1 (NVIDIA L4) of node b", "  that is enough by itself, so the cause is the one on the first line"}},
		"no such model": {share.Share{Cards: 1, MemoryMiB: 1000}, []string{"H100"}, []string{
			"main: no node offers enough cards of a model that the pod accepts; see `kubectl gpuslice top cards`"}},
	} {
		t.Run(name, func(t *testing.T) {
			limits := &share.Limits{Containers: []share.ContainerLimits{{Name: "main", Share: tc.share}}, Models: tc.models}
			if diff := cmp.Diff(tc.want, room(cards, limits)[0].lines()); diff != "" {
				t.Errorf("(-want +got):\n%s", diff)
			}
		})
	}
}

func TestBarKeepsItsWidth(t *testing.T) {
	for want, got := range map[string]string{
		"███░░░······": bar(25, 50, 100),
		"█···········": bar(1, 0, 1000),
		"████████████": bar(300, 50, 100),
		"············": bar(5, 5, 0),
	} {
		if got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}

func TestWhyTellsAKillOnceAndAsPlainText(t *testing.T) {
	const message = "Killed process \x1b[2Jevil"
	pod := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Annotations: map[string]string{share.GPUAnnotation: "0.5"}},
		Status:     corev1.PodStatus{Conditions: []corev1.PodCondition{{Type: share.ConditionMemoryExceeded, Status: corev1.ConditionTrue, Message: message}}},
	}
	event := corev1.Event{Type: corev1.EventTypeWarning, ReportingController: "gpuslice-agent", Message: message}
	var out strings.Builder
	Explain(&survey.Snapshot{}, pod, []corev1.Event{event}).Print(&out)
	if got := out.String(); strings.Count(got, "Killed process") != 1 || strings.Contains(got, "\x1b") || !strings.Contains(got, "missed the webhook") {
		t.Errorf("got %q", got)
	}
}
