package node

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/clientcmd"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/e2e/internal/harness"
	"github.com/gpuslice/gpuslice/e2e/internal/sandbox"
)

func TestAnAgentWritesOnlyItsOwnPartOfItsOwnNode(t *testing.T) {
	sideBySide(t)
	addNode(t, "own")
	addNode(t, "other")
	namespace := harness.Namespace(t)
	named := func(name string) metav1.ObjectMeta { return metav1.ObjectMeta{Name: name} }
	podAt := func(node string) *corev1.Pod {
		pod := harness.Pod(namespace, node, "")
		pod.Spec.NodeName = node
		create(t, pod)
		return pod
	}
	ownPod, otherPod := podAt("own"), podAt("other")
	ownNode, otherNode := &corev1.Node{ObjectMeta: named("own")}, &corev1.Node{ObjectMeta: named("other")}
	otherGPUs := &v1alpha1.GPUNode{ObjectMeta: named("other")}
	create(t, otherGPUs)

	agentOf := func(node string) client.Client {
		config, err := clientcmd.BuildConfigFromFlags("", agentKubeconfig(t, node))
		harness.Must(t, err)
		c, err := client.New(config, client.Options{Scheme: harness.Cluster.Client.Scheme()})
		harness.Must(t, err)
		return client.NewDryRunClient(c)
	}
	agent, ctx := agentOf("own"), t.Context()
	patch := func(object client.Object, patch string) error {
		return agent.Status().Patch(ctx, object.DeepCopyObject().(client.Object), client.RawPatch(types.StrategicMergePatchType, []byte(patch)))
	}
	event := func(host string) error {
		return agent.Create(ctx, &corev1.Event{
			ObjectMeta:     metav1.ObjectMeta{Namespace: namespace, Name: host},
			InvolvedObject: corev1.ObjectReference{Namespace: namespace}, Source: corev1.EventSource{Host: host},
		})
	}
	lease := func(name string) error {
		return agent.Create(ctx, &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Namespace: sandbox.Namespace, Name: name}})
	}
	const (
		resource  = `{"status":{"capacity":{"gpuslice.dev/compute":"100"}}}`
		condition = `{"status":{"conditions":[{"type":"gpuslice.dev/MemoryExceeded","status":"True"}]}}`
		label     = `{"metadata":{"labels":{"a":"b"}}}`
		foreign   = "may write only what belongs to that node"
	)
	harness.Eventually(t, "the policy to be in force", func(context.Context) error {
		if patch(otherNode, resource) == nil {
			return errors.New("it is not")
		}
		return nil
	})
	for name, tc := range map[string]struct {
		err  error
		want string
	}{
		"its node's resources":     {patch(ownNode, resource), "<nil>"},
		"its pod's condition":      {patch(ownPod, condition), "<nil>"},
		"its GPUNode":              {agent.Create(ctx, &v1alpha1.GPUNode{ObjectMeta: named("own")}), "<nil>"},
		"its event":                {event("own"), "<nil>"},
		"its Lease":                {lease(share.HeartbeatPrefix + "own"), "<nil>"},
		"another node's Lease":     {lease(share.HeartbeatPrefix + "other"), foreign},
		"the extender's Lease":     {lease("gpuslice-extender"), foreign},
		"another node's resources": {patch(otherNode, resource), foreign},
		"another node's pod":       {patch(otherPod, condition), foreign},
		"another node's GPUNode":   {agent.Status().Update(ctx, otherGPUs), foreign},
		"a GPUNode for another":    {agent.Create(ctx, &v1alpha1.GPUNode{ObjectMeta: named("third")}), foreign},
		"another node's event":     {event("other"), foreign},
		"its node's labels":        {patch(ownNode, label), "only a node's resources"},
		"its node's addresses":     {patch(ownNode, `{"status":{"addresses":[{"type":"InternalIP","address":"192.0.2.1"}]}}`), "only a node's resources"},
		"its node's CPUs":          {patch(ownNode, `{"status":{"allocatable":{"cpu":null}}}`), "only the resources under"},
		"its pod's labels":         {patch(ownPod, label), "a pod's conditions"},
		"its pod's phase":          {patch(ownPod, `{"status":{"phase":"Failed"}}`), "a pod's conditions"},
		"its pod's readiness":      {patch(ownPod, `{"status":{"conditions":[{"type":"Ready","status":"True"}]}}`), "only the conditions under"},
		"policies":                 {agent.List(ctx, &v1alpha1.GPUPolicyList{}), "cannot list"},
		"a token with no node":     {agentOf("").Create(ctx, &v1alpha1.GPUNode{ObjectMeta: named("own")}), "names no node"},
	} {
		if got := fmt.Sprint(tc.err); !strings.Contains(got, tc.want) {
			t.Errorf("%s: got %s, want %s", name, got, tc.want)
		}
	}
}
