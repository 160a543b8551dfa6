package doctor

import (
	"errors"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	admissionregistrationv1 "k8s.io/api/admissionregistration/v1"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/cmd/kubectl-gpuslice/internal/cluster"
)

func deployment(component string, want, ready int32) appsv1.Deployment {
	return appsv1.Deployment{
		ObjectMeta: metav1.ObjectMeta{Labels: map[string]string{cluster.ComponentLabel: component}},
		Spec:       appsv1.DeploymentSpec{Replicas: &want},
		Status:     appsv1.DeploymentStatus{ReadyReplicas: ready},
	}
}

func TestAnExtenderOfItsOwnStandsInForTheChartsScheduler(t *testing.T) {
	for ready, faults := range map[int32]int{2: 0, 0: 1} {
		in := &cluster.Installation{}
		in.Deployments.Items = []appsv1.Deployment{deployment("scheduler", 0, 0), deployment("extender", 2, ready)}
		var found findings
		if checkScheduler(state{Installation: in}, &found); len(found) != faults {
			t.Errorf("with %d extenders ready, got %v, want %d faults", ready, found, faults)
		}
	}
}

// The faults are planted in a real cluster by e2e/install. These must not be taken for faults.
func TestWebhookWarningsAreNoFaults(t *testing.T) {
	for problem, plant := range map[string]func(*cluster.Installation){
		"1 of 2 replicas are ready":                                func(in *cluster.Installation) { in.Deployments.Items[0].Status.ReadyReplicas = 1 },
		"a trial pod was refused, so admission is untested: quota": func(in *cluster.Installation) { in.ProbeError = errors.New("quota") },
		"namespace kube-system is excluded, so admission is untested": func(in *cluster.Installation) {
			in.Probe = &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "kube-system"}}
		},
	} {
		in := &cluster.Installation{Probe: &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Annotations: map[string]string{share.LimitsAnnotation: "{}"}}}}
		in.Deployments.Items = []appsv1.Deployment{deployment("webhook", 2, 2)}
		in.Validating.Items = make([]admissionregistrationv1.ValidatingWebhookConfiguration, 1)
		in.Mutating.Items = []admissionregistrationv1.MutatingWebhookConfiguration{{Webhooks: []admissionregistrationv1.MutatingWebhook{{
			NamespaceSelector: &metav1.LabelSelector{MatchLabels: map[string]string{corev1.LabelMetadataName: "default"}},
		}}}}
		plant(in)

		var found findings
		checkWebhook(state{Installation: in}, &found)
		withoutFix := cmp.Transformer("", func(f Finding) string { return string(f.Severity) + ": " + f.Problem })
		if diff := cmp.Diff(findings{{Severity: Warning, Problem: problem}}, found, withoutFix); diff != "" {
			t.Errorf("(-want +got):\n%s", diff)
		}
	}
}

func TestACardWithoutTheGateIsAWarningUnlessTheGateIsOff(t *testing.T) {
	for message, warnings := range map[string]int{"the gate is not used: its self-test failed: no": 1, "": 0} {
		node := v1alpha1.GPUNode{Status: v1alpha1.GPUNodeStatus{Cards: []v1alpha1.Card{{
			UUID: "GPU-0", State: v1alpha1.CardReady, Message: message,
			Levels: v1alpha1.Levels{Memory: v1alpha1.MemoryLevelWatchdog, Compute: v1alpha1.ComputeLevelThrottle},
		}}}}
		var found findings
		checkLevels(state{Snapshot: &cluster.Snapshot{GPUNodes: []v1alpha1.GPUNode{node}}}, &found)
		if len(found) != warnings || warnings > 0 && (found[0].Severity != Warning || !strings.Contains(found[0].Fix, message)) {
			t.Errorf("a card that says %q gives %v", message, found)
		}
	}
}
