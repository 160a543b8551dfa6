package plan

import (
	"fmt"
	"math/rand/v2"
	"strconv"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/api/v1alpha1"
)

const cardMiB = 16_000

// builder makes a Cluster. Its pods are in the namespace "team", and each has a controller of its own.
type builder struct{ Cluster }

// newBuilder starts with nodes that each have that many cards, and a label "name".
func newBuilder(cards int, names ...string) *builder {
	b := &builder{}
	for _, name := range names {
		meta := metav1.ObjectMeta{Name: name, Labels: map[string]string{"name": name}}
		totals := share.NodeResources(cards, int64(cards)*cardMiB)
		totals[corev1.ResourcePods], totals[corev1.ResourceCPU] = resource.MustParse("110"), resource.MustParse("64")
		b.Nodes = append(b.Nodes, corev1.Node{ObjectMeta: meta, Status: corev1.NodeStatus{Allocatable: totals}})
		status := v1alpha1.GPUNodeStatus{Conditions: []metav1.Condition{{Type: v1alpha1.GPUNodeReady, Status: metav1.ConditionTrue}}}
		for i := range cards {
			status.Cards = append(status.Cards, v1alpha1.Card{UUID: fmt.Sprint(name, "/", i), Model: "T4", UsableMemoryMiB: cardMiB, State: v1alpha1.CardReady})
		}
		b.GPUNodes = append(b.GPUNodes, v1alpha1.GPUNode{ObjectMeta: meta, Status: status})
	}
	return b
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func part(percent int64) share.Share {
	fraction := must(share.NewFraction(percent, 100))
	return share.Share{Cards: 1, MemoryFraction: fraction, Compute: fraction}
}

// wait adds a pod with no node. The result is good until the next pod is added.
func (b *builder) wait(name string, percent int64) *corev1.Pod {
	s := part(percent)
	b.Pods = append(b.Pods, corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: "team", Name: name, UID: types.UID(name), CreationTimestamp: metav1.NewTime(time.Unix(int64(len(b.Pods)), 0)),
			OwnerReferences: []metav1.OwnerReference{{Kind: "ReplicaSet", UID: types.UID("of-" + name), Controller: new(true)}},
			Annotations:     map[string]string{share.LimitsAnnotation: must(share.Limits{Containers: []share.ContainerLimits{{Name: "main", Share: s}}}.Encode())},
		},
		Spec: corev1.PodSpec{Containers: []corev1.Container{{Name: "main", Resources: corev1.ResourceRequirements{Requests: s.Resources()}}}},
	})
	return &b.Pods[len(b.Pods)-1]
}

// run is wait for a pod that holds a card.
func (b *builder) run(name string, percent int64, node string, card int) *corev1.Pod {
	pod, container := b.wait(name, percent), share.ContainerAllocation{Name: "main"}
	container.Add(part(percent), fmt.Sprint(node, "/", card), cardMiB)
	pod.Spec.NodeName = node
	pod.Annotations[share.AllocationAnnotation] = must(share.Allocation{Containers: []share.ContainerAllocation{container}}.Encode())
	return pod
}

func (b *builder) quota(spec v1alpha1.GPUQuotaSpec) {
	b.Quotas = append(b.Quotas, v1alpha1.GPUQuota{ObjectMeta: metav1.ObjectMeta{Namespace: "team", Name: "quota"}, Spec: spec})
}

func editLimits(pod *corev1.Pod, edit func(*share.Limits)) {
	limits := must(share.LimitsOf(pod.Annotations))
	edit(limits)
	pod.Annotations[share.LimitsAnnotation] = must(limits.Encode())
}

func repel(pod *corev1.Pod) {
	pod.Spec.Affinity = &corev1.Affinity{PodAntiAffinity: &corev1.PodAntiAffinity{
		RequiredDuringSchedulingIgnoredDuringExecution: []corev1.PodAffinityTerm{{TopologyKey: "name"}},
	}}
}

// scattered has 1.5 cards' worth of shares on three of four nodes of two cards. The pods are a, b and c.
func scattered() *builder {
	b := newBuilder(2, "n1", "n2", "n3", "n4")
	b.run("a", 25, "n1", 0)
	b.run("b", 75, "n2", 0)
	b.run("c", 50, "n3", 1)
	return b
}

func TestWhatIsInUseLeavesOutEmptyNodesAndThoseOfDaemonSets(t *testing.T) {
	b := scattered()
	b.run("monitor", 10, "n4", 0).OwnerReferences[0].Kind = "DaemonSet"
	p := New(b.Cluster)
	want := []Footprint{{Nodes: 4, Cards: 8, CardsInUse: 4, Booked: 1.6}, {Nodes: 3, Cards: 6, CardsInUse: 3, Booked: 1.5}}
	if diff := cmp.Diff(want, []Footprint{p.Installed(), p.InUse()}); diff != "" {
		t.Errorf("installed and in use (-want +got):\n%s", diff)
	}
}

func TestFewestPacksTheSharesAnewWithinTheirRules(t *testing.T) {
	tests := map[string]struct {
		edit  func(*builder)
		sizes Sizes
		want  string
	}{
		"onto the fullest node": {want: "2 cards, 1.5 booked, spare [n1 n3 n4], 0 stay"},
		"a selector": {
			edit: func(b *builder) { b.Pods[0].Spec.NodeSelector = map[string]string{"name": "n1"} },
			want: "3 cards, 1.5 booked, spare [n3 n4], 0 stay",
		},
		"CPU": {
			edit: func(b *builder) {
				for _, pod := range b.Pods {
					pod.Spec.Containers[0].Resources.Requests[corev1.ResourceCPU] = resource.MustParse("30")
				}
			},
			want: "3 cards, 1.5 booked, spare [n1 n4], 0 stay",
		},
		"a cordoned node":   {edit: func(b *builder) { b.Nodes[1].Spec.Unschedulable = true }, want: "2 cards, 1.5 booked, spare [n1 n2 n4], 0 stay"},
		"pod anti-affinity": {edit: func(b *builder) { repel(&b.Pods[0]) }, want: "2 cards, 1.5 booked, spare [n2 n3 n4], 1 stay"},
		"a pod that no node would take today": {
			edit: func(b *builder) { b.Pods[2].Spec.NodeSelector = map[string]string{"name": "gone"} },
			want: "2 cards, 1.5 booked, spare [n1 n2 n4], 1 stay",
		},
		"a quota that was lowered": {
			edit: func(b *builder) { b.quota(v1alpha1.GPUQuotaSpec{Cards: "1"}) }, want: "2 cards, 1.5 booked, spare [n1 n3 n4], 0 stay",
		},
		"suggested sizes": {
			sizes: Sizes{{Namespace: "team", Name: "b"}: {"main": {MemoryMiB: 4000, ComputeMilli: 100}}},
			want:  "1 cards, 1 booked, spare [n1 n3 n4], 0 stay",
		},
		"a pod that needs no card": {
			sizes: Sizes{{Namespace: "team", Name: "b"}: {"main": {}}}, want: "1 cards, 0.75 booked, spare [n1 n3 n4], 0 stay",
		},
		"a pod that has grown": {
			edit: func(b *builder) {
				editLimits(&b.Pods[1], func(l *share.Limits) {
					l.Resize = &share.Resize{Containers: l.Containers}
					l.Containers = []share.ContainerLimits{{Name: "main", Share: part(10)}}
				})
			},
			want: "2 cards, 1.5 booked, spare [n1 n3 n4], 0 stay",
		},
	}
	for name, tt := range tests {
		t.Run(name, func(t *testing.T) {
			b := scattered()
			if tt.edit != nil {
				tt.edit(b)
			}
			packing := New(b.Cluster).Fewest(tt.sizes)
			if got := fmt.Sprintf("%d cards, %v booked, spare %v, %d stay", packing.CardsInUse, packing.Booked, packing.Spare, packing.Staying); got != tt.want {
				t.Errorf("got %s\nwant %s", got, tt.want)
			}
		})
	}
}

func TestFewestIsNeverWorseThanTheClusterAsItIs(t *testing.T) {
	// Largest first needs three cards for these.
	b := newBuilder(1, "n1", "n2", "n3")
	for i, percent := range []int64{40, 30, 30, 40, 30, 30} {
		b.run(strconv.Itoa(i), percent, b.Nodes[i/3].Name, 0)
	}
	if got := New(b.Cluster).Fewest(nil); got.Nodes != 2 {
		t.Errorf("got %+v, want the 2 nodes that are in use", got)
	}
}

func TestLosingANodeCountsCardsAndNotTotals(t *testing.T) {
	b := newBuilder(2, "lost", "kept")
	b.run("left", 60, "kept", 0)
	b.run("right", 60, "kept", 1)
	b.run("half", 50, "lost", 0)
	b.run("apart", 20, "lost", 0).Spec.TopologySpreadConstraints = []corev1.TopologySpreadConstraint{{WhenUnsatisfiable: corev1.DoNotSchedule}}
	b.run("bare", 10, "lost", 1).OwnerReferences = nil
	got, err := New(b.Cluster).Without([]string{"lost", "lost"})
	want := Loss{Nodes: []string{"lost"}, Moves: []Move{
		{Namespace: "team", Pod: "half", From: "lost"},
		{Namespace: "team", Pod: "apart", From: "lost", To: "kept", Unchecked: true},
		{Namespace: "team", Pod: "bare", From: "lost", To: "kept", Bare: true},
	}}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("error %v, loss (-want +got):\n%s", err, diff)
	}
	if _, err := New(b.Cluster).Without([]string{"lots"}); err == nil {
		t.Error("a node that does not exist was lost")
	}
}

func TestALossThatFitsOnlyInSomeOrdersSaysSo(t *testing.T) {
	b := newBuilder(2, "lost", "kept")
	b.run("large", 70, "lost", 0)
	b.run("larger", 70, "lost", 1)
	b.run("small", 30, "lost", 0)
	b.run("smaller", 30, "lost", 1)
	if got := must(New(b.Cluster).Without([]string{"lost"})); got.Stranded() != 0 || !got.DependsOnOrder {
		t.Errorf("got %+v, want room for all that depends on the order", got)
	}
}

func TestWaitingSaysWhatWouldStartEachPod(t *testing.T) {
	move := Move{Namespace: "team", Pod: "small", From: "n1", To: "n2"}
	tests := map[string]struct {
		percent int64
		edit    func(*builder)
		want    Start
	}{
		"nothing": {percent: 70, want: Start{Outlook: HasRoom, Node: "n1"}},
		"a move":  {percent: 100, edit: func(b *builder) { b.Pods[1].OwnerReferences = nil }, want: Start{Outlook: AfterMoves, Node: "n1", Moves: []Move{move}}},
		"a movable pod before another": {
			percent: 100, edit: func(b *builder) { editLimits(&b.Pods[1], func(l *share.Limits) { l.Movable = true }) },
			want: Start{Outlook: AfterMoves, Node: "n2", Moves: []Move{{Namespace: "team", Pod: "large", From: "n2", To: "n1", Movable: true}}},
		},
		"pods that nothing would replace": {
			percent: 100, edit: func(b *builder) { b.Pods[0].OwnerReferences, b.Pods[1].OwnerReferences = nil, nil }, want: Start{Outlook: NoRoom},
		},
		"quota": {percent: 100, edit: func(b *builder) { b.quota(v1alpha1.GPUQuotaSpec{Cards: "1"}) }, want: Start{Outlook: OverQuota}},
	}
	for name, tt := range tests {
		t.Run(name, func(t *testing.T) {
			b := newBuilder(1, "n1", "n2")
			b.run("small", 25, "n1", 0)
			b.run("large", 50, "n2", 0)
			b.wait("new", tt.percent)
			if tt.edit != nil {
				tt.edit(b)
			}
			tt.want.Namespace, tt.want.Pod = "team", "new"
			p := New(b.Cluster)
			alone, _ := p.Start("new")
			if diff := cmp.Diff([]Start{tt.want, tt.want}, append(p.Waiting(), alone)); diff != "" {
				t.Errorf("among all, and alone (-want +got):\n%s", diff)
			}
		})
	}
}

func TestAPodFindsItsOneNodeAmongMoreThanASampleWithRoom(t *testing.T) {
	var names []string
	for i := range 1200 {
		names = append(names, fmt.Sprintf("n%04d", i))
	}
	b := newBuilder(1, names...)
	b.wait("pod", 50).Spec.NodeSelector = map[string]string{"name": "n1100"}
	if got := New(b.Cluster).Waiting()[0]; got.Outlook != HasRoom || got.Node != "n1100" {
		t.Errorf("got %+v, want room on n1100", got)
	}
}

func TestALongQueueOfUnlikePodsIsSearchedOnlyAtItsHead(t *testing.T) {
	b := newBuilder(1, "n1")
	for i := range int64(maxSearches + 1) {
		b.wait(fmt.Sprint("unlike-", i), 1+i)
	}
	b.wait("as-the-first", 1)
	got := New(b.Cluster).Waiting()[maxSearches:]
	if got[0].Outlook != NotSearched || got[1].Outlook != HasRoom {
		t.Errorf("the last two are %+v", got)
	}
}

// BenchmarkPlan asks every question of 5,000 nodes, with a share on each card and 1,000 pods that wait.
func BenchmarkPlan(b *testing.B) {
	names := make([]string, 5000)
	for i := range names {
		names[i] = fmt.Sprintf("node-%04d", i)
	}
	random, cluster, sizes := rand.New(rand.NewPCG(1, 1)), newBuilder(8, names...), Sizes{}
	for i := range 8 * len(names) {
		pod := cluster.run(strconv.Itoa(i), 20+random.Int64N(70), names[i/8], i%8)
		pod.Spec.Containers[0].Resources.Requests[corev1.ResourceCPU] = *resource.NewQuantity(1+random.Int64N(6), resource.DecimalSI)
		if i%4 == 0 {
			sizes[types.NamespacedName{Namespace: pod.Namespace, Name: pod.Name}] = map[string]share.Use{"main": {MemoryMiB: 256 * (1 + random.Int64N(12))}}
		}
	}
	for i := range 1000 {
		cluster.wait(fmt.Sprint("waiting-", i), 81+random.Int64N(20))
	}
	for b.Loop() {
		p := New(cluster.Cluster)
		b.ReportMetric(float64(p.Fewest(nil).Nodes), "nodes")
		b.ReportMetric(float64(p.Fewest(sizes).Nodes), "nodes-suggested")
		if loss := must(p.Without(names[:1])); len(loss.Moves) != 8 || p.Waiting()[0].Outlook != AfterMoves {
			b.Fatalf("losing a node gives %+v, and the first waiting pod %+v", loss, p.Waiting()[0])
		}
	}
}
