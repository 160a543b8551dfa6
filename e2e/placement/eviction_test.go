package placement

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/e2e/internal/bookings"
	"github.com/gpuslice/gpuslice/e2e/internal/harness"
	"github.com/gpuslice/gpuslice/e2e/internal/sandbox"
)

func requirePeer(pod *corev1.Pod, app, topologyKey string) {
	terms := []corev1.PodAffinityTerm{{LabelSelector: selecting(app), TopologyKey: topologyKey}}
	pod.Spec.Affinity = &corev1.Affinity{PodAffinity: &corev1.PodAffinity{RequiredDuringSchedulingIgnoredDuringExecution: terms}}
}

// onCard returns a pod that is created already bound, with that many thousandths of a card.
func (p *pool) onCard(name string, node sandbox.HollowNode, card int, thousandths int64) *corev1.Pod {
	s := bookings.Part(thousandths)
	grant := share.Grant{UUID: node.Cards[card].UUID, Use: s.On(node.Cards[card].UsableMemoryMiB)}
	record, err := share.Allocation{Containers: []share.ContainerAllocation{{Name: "main", Cards: []share.Grant{grant}}}}.Encode()
	harness.Must(p.t, err)
	pod := p.pod(name, s)
	pod.Spec.NodeName, pod.Annotations[share.AllocationAnnotation], pod.Annotations[share.DevicesPrefix+"main"] = node.Name, record, grant.UUID
	return pod
}

// protect has a policy refuse every write to a pod's status, which an eviction needs too.
func (p *pool) protect(pod *corev1.Pod) {
	p.t.Helper()
	named := metav1.ObjectMeta{Name: p.name}
	policy := &admissionv1.ValidatingAdmissionPolicy{ObjectMeta: named, Spec: admissionv1.ValidatingAdmissionPolicySpec{
		MatchConstraints: &admissionv1.MatchResources{ResourceRules: []admissionv1.NamedRuleWithOperations{{
			ResourceNames: []string{pod.Name},
			RuleWithOperations: admissionv1.RuleWithOperations{
				Operations: []admissionv1.OperationType{admissionv1.Update},
				Rule:       admissionv1.Rule{APIGroups: []string{""}, APIVersions: []string{"v1"}, Resources: []string{"pods/status"}},
			},
		}}},
		Validations: []admissionv1.Validation{{Expression: fmt.Sprintf("request.namespace != %q", p.name)}},
	}}
	binding := &admissionv1.ValidatingAdmissionPolicyBinding{ObjectMeta: named, Spec: admissionv1.ValidatingAdmissionPolicyBindingSpec{
		PolicyName: p.name, ValidationActions: []admissionv1.ValidationAction{admissionv1.Deny},
	}}
	harness.Create(p.t, policy, binding)
	p.t.Cleanup(func() {
		ctx := context.Background()
		harness.Must(p.t, errors.Join(harness.Cluster.Client.Delete(ctx, binding), harness.Cluster.Client.Delete(ctx, policy)))
	})
	harness.Eventually(p.t, "the policy to apply", func(ctx context.Context) error {
		if err := harness.Cluster.Client.Status().Patch(ctx, pod.DeepCopy(), client.MergeFrom(pod), client.DryRunAll); !apierrors.IsInvalid(err) {
			return errors.Join(errors.New("the write is not refused"), err)
		}
		return nil
	})
}

// evicted returns the pool's pods that are leaving because they were preempted.
func (p *pool) evicted() []corev1.Pod {
	pods, _ := p.audit()
	return slices.DeleteFunc(pods, func(pod corev1.Pod) bool { return !preempted(&pod) })
}

func preempted(pod *corev1.Pod) bool {
	return pod.DeletionTimestamp != nil && harness.Condition(pod, corev1.DisruptionTarget).Reason == corev1.PodReasonPreemptionByScheduler
}

// wantNoEviction creates a pod, and checks that it is given the reason and that nobody is evicted for it.
func (p *pool) wantNoEviction(pod *corev1.Pod, reason string) {
	p.t.Helper()
	harness.Create(p.t, pod)
	awaitRefusal(p.t, pod, reason)
	for _, victim := range p.evicted() {
		p.t.Errorf("pod %s was evicted", victim.Name)
	}
}

func TestThePodThatThePreemptorsAffinityNeedsIsNotEvicted(t *testing.T) {
	t.Parallel()
	p := newPool(t, 1, t4MiB, t4MiB)
	cache, urgent := p.pod("cache", bookings.Part(600)), p.urgent("urgent", bookings.Part(500))
	cache.Labels = map[string]string{"app": "cache"}
	p.place(p.urgent("high", bookings.Part(600)), cache)
	requirePeer(urgent, "cache", corev1.LabelHostname)
	p.wantNoEviction(urgent, "evicting pods would break a required pod affinity")
}

func TestTheSchedulerEvictsNobodyForAPodWhosePeerIsLeaving(t *testing.T) {
	t.Parallel()
	p := newPool(t, 1, t4MiB)
	cache, urgent := p.urgent("cache", share.Share{}), p.urgent("urgent", bookings.Part(500))
	cache.Labels = map[string]string{"app": "cache"}
	p.place(cache)
	harness.Must(t, harness.Cluster.Client.Delete(t.Context(), cache))
	p.place(p.pod("low", bookings.Part(1000)))
	requirePeer(urgent, "cache", corev1.LabelHostname)
	p.wantNoEviction(urgent, "no candidate node for preemption")
}

func TestNobodyIsEvictedIfOneOfTheVictimsCannotBe(t *testing.T) {
	t.Parallel()
	for reason, s := range map[string]share.Share{
		"no candidate node for preemption": bookings.Part(1000),
		"the API server refuses to evict":  bookings.Memory(t4MiB),
	} {
		t.Run(reason, func(t *testing.T) {
			t.Parallel()
			p := newPool(t, 1, t4MiB)
			protected := p.pod("protected", bookings.Part(400))
			p.place(p.pod("low", bookings.Part(400)), protected)
			p.protect(protected)
			p.wantNoEviction(p.urgent("urgent", s), reason)
		})
	}
}

func TestAStreamOfSmallPodsCannotStarveALargeOne(t *testing.T) {
	t.Parallel()
	for name, s := range map[string]share.Share{"the scheduler evicts": bookings.Part(1000), "the extender evicts": bookings.Memory(t4MiB)} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			p := newPool(t, 1, t4MiB, t4MiB)
			for i := range 8 {
				harness.Create(t, p.onCard(fmt.Sprint("low-", i), p.nodes[0], i%2, 200))
			}
			large := p.urgent("large", s)
			harness.Create(t, large)
			var victims []corev1.Pod
			harness.Eventually(t, "a card's pods to be evicted", func(context.Context) error {
				if victims = p.evicted(); len(victims) < 4 {
					return fmt.Errorf("%d are", len(victims))
				}
				return nil
			})
			// Each victim that leaves is followed by a pod that would fit in its place, and that only the extender can refuse.
			for i := range victims {
				small := p.pod(fmt.Sprint("small-", i), bookings.Memory(t4MiB/4))
				small.Spec.Containers[0].Resources = corev1.ResourceRequirements{}
				harness.Create(t, small)
				if awaitRefusal(t, small, "room is kept for a pod"); strings.Contains(refusal(small), "overbooked") {
					t.Errorf("a bystander is told: %s", refusal(small))
				}
				harness.Must(t, harness.DeletePod(t.Context(), &victims[i]))
			}
			harness.AwaitPod(t, large, "bound", harness.Bound)
			if more := p.evicted(); len(victims) != 4 || len(more) > 0 {
				t.Errorf("%d pods were evicted, want 4", len(victims)+len(more))
			}
		})
	}
}
