package chart

import (
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"
)

const (
	customized = "--values=testdata/customized.yaml"
	optional   = "--set=autoscaling.enabled=true,monitoring.serviceMonitors=true,monitoring.alerts=true,monitoring.dashboard=true,webhook.certManager.enabled=true"
)

// object is what the tests read of any rendered object. Only a workload has a template.
type object struct {
	Kind     string
	Metadata metav1.ObjectMeta
	Spec     struct{ Template corev1.PodTemplateSpec }
}

func objects(t *testing.T, args string) []object {
	t.Helper()
	var all []object
	for document := range strings.SplitSeq(mustRender(t, args), "\n---\n") {
		var o object
		if err := yaml.Unmarshal([]byte(document), &o); err != nil {
			t.Fatalf("%v in:\n%s", err, document)
		}
		if o.Kind != "" {
			all = append(all, o)
		}
	}
	return all
}

// pods returns the template of each workload, by component.
func pods(t *testing.T, args string) map[string]corev1.PodTemplateSpec {
	t.Helper()
	templates := map[string]corev1.PodTemplateSpec{}
	for _, o := range objects(t, args) {
		if pod := o.Spec.Template; len(pod.Spec.Containers) > 0 {
			templates[pod.Labels["app.kubernetes.io/component"]] = pod
		}
	}
	if len(templates) != 4 {
		t.Fatalf("got %d workloads, want the webhook, the scheduler, the agent and the clean-up", len(templates))
	}
	return templates
}

func TestEachPodGetsItsComponentsValues(t *testing.T) {
	for component, pod := range pods(t, customized) {
		from := component
		if component == "cleanup" {
			from = "webhook"
		}
		got := []string{
			pod.Labels["team"], pod.Labels["part"], pod.Annotations["note"],
			pod.Spec.Affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution.NodeSelectorTerms[0].MatchExpressions[0].Key,
		}
		if diff := cmp.Diff([]string{"platform", from, from + ": {{ text }}", from}, got); diff != "" {
			t.Errorf("%s (-want +got):\n%s", component, diff)
		}
	}
}

func TestASpreadConstraintSelectsItsOwnComponent(t *testing.T) {
	templates := pods(t, customized)
	for _, component := range []string{"webhook", "scheduler", "agent"} {
		want := []corev1.TopologySpreadConstraint{{
			MaxSkew: 2, TopologyKey: component, WhenUnsatisfiable: corev1.DoNotSchedule,
			LabelSelector: &metav1.LabelSelector{MatchLabels: map[string]string{
				"app.kubernetes.io/name": "gpuslice", "app.kubernetes.io/instance": "gpuslice", "app.kubernetes.io/component": component,
			}},
		}}
		if diff := cmp.Diff(want, templates[component].Spec.TopologySpreadConstraints); diff != "" {
			t.Errorf("%s (-want +got):\n%s", component, diff)
		}
	}
}

func TestCommonLabelsAreOnEveryObject(t *testing.T) {
	for _, args := range []string{customized, customized + " " + optional} {
		for _, o := range objects(t, args) {
			if o.Metadata.Labels["team"] != "platform" {
				t.Errorf("%s %s has only the labels %v", o.Kind, o.Metadata.Name, o.Metadata.Labels)
			}
		}
	}
}

func TestEachImageTakesItsOwnDigest(t *testing.T) {
	digits := map[string]string{"webhook": "1", "extender": "2", "agent": "3", "cleanup": "3", "kube-scheduler": "4"}
	for _, pod := range pods(t, customized) {
		for _, c := range pod.Spec.Containers {
			if !strings.HasSuffix(c.Image, "@sha256:"+strings.Repeat(digits[c.Name], 64)) {
				t.Errorf("container %s has the image %s", c.Name, c.Image)
			}
		}
	}
}

func TestOpenShiftPicksTheUser(t *testing.T) {
	for component, pod := range pods(t, preset("openshift")) {
		if context := pod.Spec.SecurityContext; component != "agent" && (context.RunAsUser != nil || context.RunAsGroup != nil || !*context.RunAsNonRoot) {
			t.Errorf("%s has the security context %v, want any user but root", component, context)
		}
	}
}

func TestNothingIsMountedFromEtcOnTalos(t *testing.T) {
	for _, volume := range pods(t, preset("talos"))["agent"].Spec.Volumes {
		if volume.HostPath != nil && strings.HasPrefix(volume.HostPath.Path, "/etc") {
			t.Errorf("the agent mounts %s", volume.HostPath.Path)
		}
	}
}

func TestAKSIsToldToLeaveBothWebhookConfigurationsAlone(t *testing.T) {
	exempt := slices.DeleteFunc(objects(t, preset("aks")), func(o object) bool {
		return !strings.HasSuffix(o.Kind, "WebhookConfiguration") || o.Metadata.Annotations["admissions.enforcer/disabled"] != "true"
	})
	if len(exempt) != 2 {
		t.Errorf("%d configurations have the annotation, want 2", len(exempt))
	}
}

func TestTheQuotaIsLeftOutWhenUnwanted(t *testing.T) {
	for args, want := range map[string]bool{
		"":                              true,
		"--set=criticalPodsQuota=false": false,
		"--set=webhook.priorityClassName=,scheduler.priorityClassName=high,agent.priorityClassName=null": false,
	} {
		if got := slices.ContainsFunc(objects(t, args), func(o object) bool { return o.Kind == "ResourceQuota" }); got != want {
			t.Errorf("with %q there is a quota: %t, want %t", args, got, want)
		}
	}
}
