package report

import (
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuslice/gpuslice/cmd/kubectl-gpuslice/internal/cluster"
)

func TestAWorkloadsRefusalIsToldWhileItLasts(t *testing.T) {
	failure := func(ago time.Duration, message string) corev1.Event {
		return corev1.Event{InvolvedObject: corev1.ObjectReference{UID: "owner"}, Reason: "FailedCreate", Message: message, LastTimestamp: metav1.NewTime(noon.Add(-ago))}
	}
	createdAgo := func(ago time.Duration) []corev1.Pod {
		return []corev1.Pod{{ObjectMeta: metav1.ObjectMeta{
			CreationTimestamp: metav1.NewTime(noon.Add(-ago)), OwnerReferences: []metav1.OwnerReference{{UID: "owner", Controller: new(true)}},
		}}}
	}
	failures := []corev1.Event{failure(time.Minute, "last"), failure(time.Hour, "earlier")}
	failing := &appsv1.ReplicaSetStatus{Conditions: []appsv1.ReplicaSetCondition{
		{Type: appsv1.ReplicaSetReplicaFailure, Status: corev1.ConditionTrue, Reason: "FailedCreate", Message: "first"},
	}}
	for name, tc := range map[string]struct {
		replicaSet *appsv1.ReplicaSetStatus
		events     []corev1.Event
		pods       []corev1.Pod
		want       string
	}{
		"never refused":                         {},
		"the last of several":                   {events: failures, want: "last"},
		"some pods fitted before":               {events: failures, pods: createdAgo(time.Minute), want: "last"},
		"a pod was created since":               {events: failures, pods: createdAgo(time.Second)},
		"a ReplicaSet that still fails":         {replicaSet: failing, events: failures, want: "last"},
		"one whose Events have expired":         {replicaSet: failing, want: "first"},
		"one of a revision that is given up on": {replicaSet: &appsv1.ReplicaSetStatus{}, events: failures},
	} {
		t.Run(name, func(t *testing.T) {
			owner := cluster.Owner{ObjectMeta: metav1.ObjectMeta{UID: "owner"}, ReplicaSet: tc.replicaSet}
			got := ""
			for _, r := range ExplainWorkload(&cluster.Snapshot{}, &cluster.Workload{Owners: []cluster.Owner{owner}, Events: tc.events, Pods: tc.pods}).Refused {
				got += r.Message
			}
			if got != tc.want {
				t.Errorf("got %q, want %q", got, tc.want)
			}
		})
	}
}

func TestAWorkloadsTroubledPodsComeFirst(t *testing.T) {
	w := &cluster.Workload{Kind: "Job", Namespace: "ns", Name: "job"}
	for name, phase := range map[string]corev1.PodPhase{
		"a": corev1.PodSucceeded, "b": corev1.PodRunning, "c": corev1.PodRunning, "d": corev1.PodFailed, "e": corev1.PodPending,
	} {
		w.Pods = append(w.Pods, corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: name}, Spec: corev1.PodSpec{NodeName: "n"}, Status: corev1.PodStatus{Phase: phase}})
	}
	var out strings.Builder
	ExplainWorkload(&cluster.Snapshot{}, w).Print(&out)
	var got []string
	for _, line := range words(out.String()) {
		if name, _, found := strings.Cut(line, " is "); found {
			got = append(got, name)
		}
	}
	if diff := cmp.Diff([]string{"ns/e", "ns/d", "ns/b", "c", "a"}, got); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}
