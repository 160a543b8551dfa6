package webhook

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/webhook/internal/policy"
)

var errNotSynced = errors.New("the policies are not loaded yet")

// policyStore holds each namespace's policies, compiled and ranked. An informer keeps it current.
type policyStore struct {
	// defaults is the set of a namespace that has no GPUPolicy.
	defaults policy.Set
	// synced reports whether the first list has been stored.
	synced func() bool

	mu   sync.RWMutex
	sets map[string]policy.Set
}

func newPolicyStore(defaults *policy.Policy) *policyStore {
	return &policyStore{defaults: policy.NewSet(defaults), synced: func() bool { return true }, sets: map[string]policy.Set{}}
}

func (s *policyStore) in(namespace string) policy.Set {
	s.mu.RLock()
	defer s.mu.RUnlock()
	if set, found := s.sets[namespace]; found {
		return set
	}
	return s.defaults
}

// put stores a policy, or deletes it if compiled is nil. The informer is its only caller, so calls never overlap.
func (s *policyStore) put(key client.ObjectKey, compiled *policy.Policy) {
	set := s.in(key.Namespace).Replace(key.Name, compiled)
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.sets[key.Namespace] = set; len(set) == len(s.defaults) {
		delete(s.sets, key.Namespace)
	}
}

// OnAdd implements cache.ResourceEventHandler.
func (s *policyStore) OnAdd(object any, _ bool) {
	if p, ok := object.(*v1alpha1.GPUPolicy); ok {
		s.put(client.ObjectKeyFromObject(p), policy.Compile(p))
	}
}

// OnUpdate implements cache.ResourceEventHandler.
func (s *policyStore) OnUpdate(_, object any) { s.OnAdd(object, false) }

// OnDelete implements cache.ResourceEventHandler.
func (s *policyStore) OnDelete(object any) {
	if name, err := toolscache.DeletionHandlingObjectToName(object); err == nil {
		s.put(name.AsNamespacedName(), nil)
	}
}

// statusWriter reconciles a namespace at a time, as a policy's status depends
// on the others there. Every replica computes the same status, so there is no leader election.
type statusWriter struct {
	client client.Client
}

func (w statusWriter) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	var list v1alpha1.GPUPolicyList
	if err := w.client.List(ctx, &list, client.InNamespace(request.Namespace)); err != nil {
		return reconcile.Result{}, err
	}
	compiled := make([]*policy.Policy, len(list.Items))
	for i := range list.Items {
		compiled[i] = policy.Compile(&list.Items[i])
	}
	set := policy.NewSet(compiled...)
	for i := range list.Items {
		p := &list.Items[i]
		status := statusOf(p, compiled[i], set)
		if equality.Semantic.DeepEqual(status, p.Status) {
			continue
		}
		p.Status = status
		// After a conflict, the other writer's update triggers another reconcile.
		if err := w.client.Status().Update(ctx, p); apierrors.IsConflict(err) {
			return reconcile.Result{}, nil
		} else if client.IgnoreNotFound(err) != nil {
			return reconcile.Result{}, err
		}
	}
	return reconcile.Result{}, nil
}

func statusOf(p *v1alpha1.GPUPolicy, compiled *policy.Policy, set policy.Set) v1alpha1.GPUPolicyStatus {
	const listedOverlaps, listedProblems = 16, 8
	valid := metav1.Condition{
		Type: v1alpha1.GPUPolicyValid, ObservedGeneration: p.Generation,
		Status: metav1.ConditionTrue, Reason: "Applied", Message: "Applies to new pods",
	}
	if problems := compiled.Problems(); len(problems) > 0 {
		valid.Status, valid.Reason = metav1.ConditionFalse, "Ignored"
		valid.Message = fmt.Sprintf("%.4096s", problems[:min(len(problems), listedProblems)].ToAggregate())
	} else if p.Spec.DryRun {
		valid.Reason, valid.Message = "DryRun", "Only records what it would change: see kubectl gpuslice audit"
	}
	overlaps := set.Overlaps(compiled)
	status := v1alpha1.GPUPolicyStatus{
		Conditions:   slices.Clone(p.Status.Conditions),
		OverlapCount: int32(len(overlaps)),
		Overlaps:     overlaps[:min(len(overlaps), listedOverlaps)],
	}
	meta.SetStatusCondition(&status.Conditions, valid)
	return status
}
