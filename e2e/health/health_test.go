// Package health tests what becomes of a node's shares when its agent falls silent or its cards are lost.
// Each test disturbs the whole node, so they run one after the other.
package health

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/e2e/internal/driver"
	"github.com/gpuslice/gpuslice/e2e/internal/harness"
	"github.com/gpuslice/gpuslice/e2e/internal/observe"
	"github.com/gpuslice/gpuslice/e2e/internal/sandbox"
)

func TestMain(m *testing.M) {
	harness.Main(m, sandbox.Options{Mode: sandbox.WithKubelet}, sandbox.Release{Set: []string{
		"webhook.replicas=1", "scheduler.replicas=1", "agent.heartbeatInterval=2s", "extender.lostCardTimeout=3s", "agent.idleAfter=30s",
	}})
}

func TestANodeWhoseAgentIsSilentTakesNoSharesAndSaysSo(t *testing.T) {
	namespace := harness.Namespace(t)
	running := start(t, harness.Pod(namespace, "running", "0.25", "--memory", "1Gi"))
	harness.Exec(t, "kubectl", "create", "rolebinding", "viewer", "-n", namespace, "--clusterrole=view", "--user=viewer")

	agent := strconv.Itoa(observe.Agent(t).PID)
	harness.Exec(t, "sh", "-c", "kill -s STOP "+agent)
	awaitWarning(t, running, share.ConditionWeakEnforcement, "nobody watches the share")
	plugin(t, "why running --as=viewer -n "+namespace, "nobody watches the share")
	plugin(t, "why running -n "+namespace, "the agent of node sandbox is silent")
	plugin(t, "doctor", "nobody watches the share of pod "+namespace+"/running", "offers no card (AgentSilent)")
	waiting := harness.Pod(namespace, "waiting", "0.25")
	harness.Create(t, waiting)
	plugin(t, "why waiting -n "+namespace, "Pending", "GPUNode is not ready (AgentSilent)")

	harness.Exec(t, "sh", "-c", "kill -s CONT "+agent)
	harness.AwaitPod(t, waiting, "running", harness.Running)
	awaitCleared(t, running, share.ConditionWeakEnforcement)
}

func TestRemovingTheLabelUnderAShareIsNoticed(t *testing.T) {
	running := start(t, harness.Pod(harness.Namespace(t), "unlabelled", "0.25", "--memory", "1Gi"))
	harness.Exec(t, "kubectl", "label", "node", sandbox.NodeName, share.EnabledLabel+"-")
	plugin(t, "why unlabelled -n "+running.Namespace, "Nobody watches its share")
	plugin(t, "doctor", "nobody watches the share of pod "+running.Namespace+"/unlabelled")
	awaitWarning(t, running, share.ConditionWeakEnforcement, "nobody watches the share")

	// With the GPUNode gone its Lease goes, so an uninstall leaves none.
	harness.Exec(t, "kubectl", "delete", "gpunode", sandbox.NodeName)
	plugin(t, "why unlabelled -n "+running.Namespace, "has no GPUNode")
	harness.Eventually(t, "the agent's Lease to go", func(ctx context.Context) error {
		var leases coordinationv1.LeaseList
		if err := harness.Cluster.Client.List(ctx, &leases, client.HasLabels{share.HeartbeatLabel}); err != nil || len(leases.Items) == 0 {
			return err
		}
		return errors.New("it is still there")
	})

	harness.Exec(t, "kubectl", "label", "node", sandbox.NodeName, share.EnabledLabel+"=true")
	awaitCleared(t, running, share.ConditionWeakEnforcement)
}

func TestPodsOnALostCardAreToldAndReplaced(t *testing.T) {
	namespace := harness.Namespace(t)
	replica := startReplica(t, namespace, "replica")
	uuid := harness.Grants(t, replica, "main")[0].UUID
	// These two do not fit on one card, so one of them is on the replica's.
	bystander := start(t, harness.Pod(namespace, "bystander", "0.7"))
	bare := start(t, harness.Pod(namespace, "bare", "0.4"))
	if harness.Grants(t, bare, "main")[0].UUID != uuid {
		bare, bystander = bystander, bare
	}

	harness.Must(t, harness.Driver(t).Lose(uuid))
	awaitWarning(t, bare, share.ConditionCardLost, "card "+uuid+" is lost")
	plugin(t, "why "+bare.Name+" -n "+namespace, "card "+uuid+" is lost", "no controller to replace it")
	plugin(t, "doctor", "pod "+namespace+"/"+bare.Name+" cannot run: card "+uuid+" is lost")
	awaitReplica(t, namespace, func(p *corev1.Pod) bool { return harness.Grants(t, p, "main")[0].UUID != uuid })
	harness.Eventually(t, "the eviction's Event", func(ctx context.Context) error {
		events, err := harness.Events(ctx, replica)
		if slices.ContainsFunc(events, func(e corev1.Event) bool { return e.Reason == "GPUCardEviction" }) {
			return nil
		}
		return errors.Join(errors.New("there is none"), err)
	})

	harness.Must(t, harness.Driver(t).Restore(uuid))
	awaitCleared(t, bare, share.ConditionCardLost)
	harness.AwaitPod(t, bystander, "running", harness.Running)
	if c := harness.Condition(bystander, share.ConditionCardLost); c.Status != "" || bare.DeletionTimestamp != nil {
		t.Errorf("the pod on the other card has the condition %+v, and the bare pod was deleted at %v", c, bare.DeletionTimestamp)
	}
}

// A virtual machine that is stopped and started has other cards, and the kubelet starts its pods again.
func TestPodsWhoseCardsHaveOtherUUIDsAreToldAndReplaced(t *testing.T) {
	namespace := harness.Namespace(t)
	old := harness.Grants(t, startReplica(t, namespace, "moved"), "main")[0].UUID
	bare := harness.Pod(namespace, "left", "0.25")
	bare.Spec.RestartPolicy = corev1.RestartPolicyAlways
	start(t, bare)

	harness.Must(t, harness.Driver(t).Update(func(c *driver.Config) { c.Cards = []driver.Card{driver.T4(8), driver.T4(9)} }))
	harness.Must(t, harness.Cluster.GenerateCDISpec(t.Context()))
	harness.Exec(t, "kubectl", "delete", "pods", "-n", sandbox.Namespace, "-l", "app.kubernetes.io/component=agent")
	awaitWarning(t, bare, share.ConditionCardLost, "has gone")
	plugin(t, "doctor", "pod "+namespace+"/left cannot run", "has gone")
	replacement := awaitReplica(t, namespace, func(p *corev1.Pod) bool { return harness.Grants(t, p, "main")[0].UUID != old })
	harness.ExpectCards(t, replacement, "main", harness.Grants(t, replacement, "main")[0].UUID)
}

func start(t *testing.T, pod *corev1.Pod) *corev1.Pod {
	t.Helper()
	harness.Create(t, pod)
	harness.AwaitPod(t, pod, "running", harness.Running)
	return pod
}

// startReplica returns the running pod of a new ReplicaSet.
func startReplica(t *testing.T, namespace, name string) *corev1.Pod {
	t.Helper()
	pod := harness.Pod(namespace, name, "0.25", "--memory", "1Gi")
	pod.Labels["replica"], pod.Spec.RestartPolicy = "true", corev1.RestartPolicyAlways
	harness.Create(t, &appsv1.ReplicaSet{
		ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name},
		Spec: appsv1.ReplicaSetSpec{
			Selector: &metav1.LabelSelector{MatchLabels: pod.Labels},
			Template: corev1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: pod.Labels, Annotations: pod.Annotations}, Spec: pod.Spec},
		},
	})
	return awaitReplica(t, namespace, func(*corev1.Pod) bool { return true })
}

func awaitReplica(t *testing.T, namespace string, wanted func(*corev1.Pod) bool) (found *corev1.Pod) {
	t.Helper()
	harness.Eventually(t, "a replica to run", func(ctx context.Context) error {
		var pods corev1.PodList
		err := harness.Cluster.Client.List(ctx, &pods, client.InNamespace(namespace), client.HasLabels{"replica"})
		for _, pod := range pods.Items {
			if found = &pod; harness.Running(found) && wanted(found) {
				return nil
			}
		}
		return errors.Join(fmt.Errorf("none of %d does as wanted", len(pods.Items)), err)
	})
	return found
}

func awaitWarning(t *testing.T, pod *corev1.Pod, kind corev1.PodConditionType, text string) {
	t.Helper()
	harness.AwaitPod(t, pod, "told "+text, func(p *corev1.Pod) bool {
		c := harness.Condition(p, kind)
		return c.Status == corev1.ConditionTrue && strings.Contains(c.Message, text)
	})
}

func awaitCleared(t *testing.T, pod *corev1.Pod, kind corev1.PodConditionType) {
	t.Helper()
	harness.AwaitPod(t, pod, "rid of "+string(kind), func(p *corev1.Pod) bool { return harness.Condition(p, kind).Status == corev1.ConditionFalse })
}

var pluginBuilt bool

// plugin waits until a command of the kubectl plugin says all the parts, whatever its exit code.
func plugin(t *testing.T, command string, parts ...string) {
	t.Helper()
	if !pluginBuilt {
		harness.Must(t, harness.Cluster.Build(t.Context(), "./cmd/kubectl-gpuslice"))
		pluginBuilt = true
	}
	harness.Eventually(t, fmt.Sprintf("%s to say %q", command, parts), func(ctx context.Context) error {
		out, _ := harness.Cluster.Exec(ctx, "kubectl-gpuslice", strings.Fields(command)...)
		if slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(out, part) }) {
			return errors.New("it says:\n" + out)
		}
		return nil
	})
}
