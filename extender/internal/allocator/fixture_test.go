package allocator

import (
	"fmt"
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	clocktesting "k8s.io/utils/clock/testing"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/extender/internal/ledger"
	"github.com/gpuslice/gpuslice/extender/internal/pack"
	"github.com/gpuslice/gpuslice/extender/internal/placement"
)

// fixture is an allocator, and the API server's counter of versions.
type fixture struct {
	*Allocator
	t       testing.TB
	clock   *clocktesting.FakeClock
	version ledger.Version
}

func newFixture(t testing.TB) *fixture {
	clock := clocktesting.NewFakeClock(time.Unix(0, 0))
	return &fixture{Allocator: New(ledger.New(), must(placement.NewEvaluator(pack.BestFit)), clock), t: t, clock: clock}
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func gpuNode(name string, cardMiB ...int64) *v1alpha1.GPUNode {
	node := &v1alpha1.GPUNode{ObjectMeta: metav1.ObjectMeta{Name: name}}
	node.Status.Conditions = []metav1.Condition{{Type: v1alpha1.GPUNodeReady, Status: metav1.ConditionTrue}}
	for i, size := range cardMiB {
		node.Status.Cards = append(node.Status.Cards, v1alpha1.Card{
			UUID: fmt.Sprint(name, "/", i), Model: "Tesla T4", TotalMemoryMiB: size, UsableMemoryMiB: size,
			State: v1alpha1.CardReady, Levels: v1alpha1.Levels{Memory: v1alpha1.MemoryLevelWatchdog},
		})
	}
	return node
}

func newNode(name string, taints ...corev1.Taint) *ledger.Node {
	return ledger.NewNode(&corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{corev1.LabelHostname: name}},
		Spec:       corev1.NodeSpec{Taints: taints},
		Status:     corev1.NodeStatus{Allocatable: corev1.ResourceList{corev1.ResourceCPU: resource.MustParse("8"), corev1.ResourcePods: resource.MustParse("110")}},
	})
}

func (f *fixture) addNode(name string, cardMiB ...int64) {
	f.ledger.SetNode(newNode(name))
	f.ledger.SetInventory(ledger.NewInventory(gpuNode(name, cardMiB...)))
}

type option func(*corev1.Pod)

// newPod returns a pod whose container, "main", asks for that much of a card, or for no card.
func newPod(name string, mib int64, options ...option) *corev1.Pod {
	pod := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: "team", Name: name, UID: types.UID(name), Annotations: map[string]string{}},
		Spec:       corev1.PodSpec{Containers: []corev1.Container{{Name: "main"}}},
	}
	if mib > 0 {
		limits(share.Limits{Containers: []share.ContainerLimits{{Name: "main", Share: share.Share{Cards: 1, MemoryMiB: mib}}}})(pod)
	}
	for _, apply := range options {
		apply(pod)
	}
	return pod
}

func limits(l share.Limits) option {
	return func(pod *corev1.Pod) { pod.Annotations[share.LimitsAnnotation] = must(l.Encode()) }
}

// on binds a pod to a node, and gives it what it asks of these cards.
func on(node string, cards ...int) option {
	return func(pod *corev1.Pod) {
		pod.Spec.NodeName = node
		container := share.ContainerAllocation{Name: "main"}
		for _, card := range cards {
			use := must(share.LimitsOf(pod.Annotations)).Containers[0].On(0)
			container.Cards = append(container.Cards, share.Grant{UUID: fmt.Sprint(node, "/", card), Use: use})
		}
		if len(cards) > 0 {
			pod.Annotations[share.AllocationAnnotation] = must(share.Allocation{Containers: []share.ContainerAllocation{container}}.Encode())
		}
	}
}

func priority(value int32) option { return func(pod *corev1.Pod) { pod.Spec.Priority = &value } }

func cpu(cores string) option {
	return func(pod *corev1.Pod) {
		pod.Spec.Containers[0].Resources.Requests = corev1.ResourceList{corev1.ResourceCPU: resource.MustParse(cores)}
	}
}

func nominated(node string) option {
	return func(pod *corev1.Pod) { pod.Status.NominatedNodeName = node }
}

func terminating(pod *corev1.Pod) { pod.DeletionTimestamp = &metav1.Time{Time: time.Unix(1, 0)} }

func unschedulable(pod *corev1.Pod) {
	pod.Status.Conditions = []corev1.PodCondition{{Type: corev1.PodScheduled, Reason: corev1.PodReasonUnschedulable}}
}

// store gives a pod its next version, which the watch does not show.
func (f *fixture) store(pod *corev1.Pod) *ledger.Pod {
	f.version++
	pod.ResourceVersion = f.version.String()
	return ledger.NewPod(pod)
}

// show gives pods their next versions, and has the watch show them.
func (f *fixture) show(pods ...*corev1.Pod) {
	for _, pod := range pods {
		f.SetPod(f.store(pod))
	}
}

func (f *fixture) delete(pod *corev1.Pod) { f.DeletePod(f.store(pod)) }

func (f *fixture) reserve(pod *ledger.Pod, node string) *ledger.Assumption {
	f.t.Helper()
	r, err := f.Reserve(pod, node)
	if err != nil {
		f.t.Fatalf("reserving for pod %s: %v", pod.Name, err)
	}
	return r
}

// refusal returns why a new share of that size would not go on a node, or "".
func (f *fixture) refusal(node string, mib int64, options ...option) string {
	return f.Hold(ledger.NewPod(newPod("probe", mib, options...)), []string{node}).Refusals[node]
}

// wantFree checks the free memory of each card of a node.
func (f *fixture) wantFree(node string, want ...int64) {
	f.t.Helper()
	var got []int64
	for _, card := range f.ledger.Snapshot().Node(node).View.Cards() {
		got = append(got, card.Free().MemoryMiB)
	}
	if !slices.Equal(got, want) {
		f.t.Errorf("node %s has %v MiB free, want %v", node, got, want)
	}
}
