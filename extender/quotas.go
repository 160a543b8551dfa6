package extender

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	corev1apply "k8s.io/client-go/applyconfigurations/core/v1"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/extender/internal/allocator"
	"github.com/gpuslice/gpuslice/extender/internal/ledger"
)

const (
	quotaResource = "gpuquotas"
	// quotaRetryInterval is how soon the extender finds the CRD, if that is installed after its start.
	quotaRetryInterval = 2 * time.Second
	// quotaVerdictInterval is how long an autoscaler can see a pod that has just gone past its quota, and buy a node for it.
	quotaVerdictInterval = 100 * time.Millisecond
	// quotaStatusInterval is also the least time between a write that fails and the next attempt.
	quotaStatusInterval = 500 * time.Millisecond
)

// watchQuotas fills the ledger with the GPUQuotas. Helm does not upgrade CRDs, so the cluster may
// lack the kind, and then has none. Any other failure keeps a new extender from placing pods.
func (s *server) watchQuotas(ctx context.Context, gpuslice rest.Interface) {
	replace := func(quotas []*ledger.Quota, version ledger.Version) {
		s.ledger.ReplaceQuotas(quotas, version)
		s.quotasUnknown.Store(false)
	}
	store := newStore(ledger.NewQuota, s.ledger.SetQuota, s.ledger.DeleteQuota, replace)
	var told sync.Once
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		err := store.watch(gpuslice, quotaResource, "", &v1alpha1.GPUQuota{}).ListAndWatchWithContext(ctx)
		switch {
		case apierrors.IsNotFound(err), apierrors.IsForbidden(err) && lacksQuotas(ctx, gpuslice):
			replace(nil, 0)
			told.Do(func() {
				log.FromContext(ctx).Info("The cluster has no GPUQuota kind. To use quotas, apply the chart's crds/ folder; no restart is needed")
			})
		case err != nil && ctx.Err() == nil:
			log.FromContext(ctx).Error(err, "Could not watch GPUQuotas, and will try again")
		}
	}, quotaRetryInterval)
}

// lacksQuotas asks discovery, which needs no rights, whether the cluster is without the kind.
func lacksQuotas(ctx context.Context, gpuslice rest.Interface) bool {
	var served metav1.APIResourceList
	text, err := gpuslice.Get().Timeout(requestTimeout).DoRaw(ctx)
	return err == nil && json.Unmarshal(text, &served) == nil &&
		!slices.ContainsFunc(served.APIResources, func(r metav1.APIResource) bool { return r.Name == quotaResource })
}

// reportQuotas keeps the quotas' status, and the conditions of the pods that wait for them, up to date.
// Every replica does so, since none may lead. Each write names the version to which it applies.
func (s *server) reportQuotas(ctx context.Context, gpuslice rest.Interface) {
	go s.report(ctx, quotaVerdictInterval, func(snapshot *ledger.Snapshot, write func(func() error)) {
		for _, v := range s.allocator.Verdicts(snapshot) {
			if v.Outdated() {
				write(func() error { return s.writeVerdict(ctx, v) })
			}
		}
	})
	s.report(ctx, quotaStatusInterval, func(snapshot *ledger.Snapshot, write func(func() error)) {
		waiting := s.allocator.Verdicts(snapshot).Waiting()
		for _, account := range snapshot.Accounts {
			for _, q := range account.Quotas {
				if status := quotaStatus(q, account, waiting[client.ObjectKeyFromObject(q)]); !equality.Semantic.DeepEqual(status, q.Status) {
					write(func() error { return writeQuotaStatus(ctx, gpuslice, q.DeepCopy(), status) })
				}
			}
		}
	})
}

// report makes a round of writes in each interval, until ctx ends. What another writer got ahead of is left to the next round.
func (s *server) report(ctx context.Context, interval time.Duration, round func(snapshot *ledger.Snapshot, write func(func() error))) {
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		if s.synced() != nil {
			return
		}
		var group errgroup.Group
		group.SetLimit(writers)
		round(s.ledger.Snapshot(), func(send func() error) {
			group.Go(func() error {
				if err := send(); !apierrors.IsConflict(err) {
					return client.IgnoreNotFound(err)
				}
				return nil
			})
		})
		if err := group.Wait(); err != nil && ctx.Err() == nil {
			log.FromContext(ctx).Error(err, "Could not report on a GPUQuota, and will try again")
			time.Sleep(quotaStatusInterval - interval)
		}
	}, interval)
}

// writeVerdict is for a pod that the scheduler refused without asking the extender, as when every node
// is full. Autoscalers buy nodes for the reason Unschedulable, so a pod has that only while it is within its quota.
func (s *server) writeVerdict(ctx context.Context, v allocator.Verdict) error {
	reason, message := corev1.PodReasonUnschedulable, "the pod is now within its GPUQuota, and no node had room for it at the scheduler's last try"
	// A release wakes the pod, which is how the chart's admission policy tells it from the scheduler's own write.
	patch := bump(v.Pod.NamespacedName)
	if v.Excess != nil {
		reason, message, patch = share.ReasonOverQuota, v.Excess.String(), corev1apply.Pod(v.Pod.Name, v.Pod.Namespace)
	}
	condition := corev1apply.PodCondition().WithType(corev1.PodScheduled).WithReason(reason).WithMessage(message)
	return patchStatus(ctx, s.client, patch.WithResourceVersion(v.Pod.Version.String()).WithStatus(corev1apply.PodStatus().WithConditions(condition)))
}

func quotaStatus(q *ledger.Quota, account *ledger.Account, waiting int32) v1alpha1.GPUQuotaStatus {
	used := func(model string) v1alpha1.CardCount { return v1alpha1.CardCount(account.Booked(model).String()) }
	status := v1alpha1.GPUQuotaStatus{ObservedGeneration: q.Generation, Used: v1alpha1.CardAmounts{Cards: used("")}, WaitingPods: waiting}
	var summary []string
	for _, m := range q.Spec.Models {
		status.Used.Models = append(status.Used.Models, v1alpha1.ModelAmount{Model: m.Model, Cards: used(m.Model)})
		summary = append(summary, fmt.Sprintf("%s %s/%s", m.Model, used(m.Model), m.Cards))
	}
	status.Summary = strings.Join(summary, ", ")
	return status
}

func writeQuotaStatus(ctx context.Context, gpuslice rest.Interface, quota *v1alpha1.GPUQuota, status v1alpha1.GPUQuotaStatus) error {
	quota.Status = status
	return gpuslice.Put().Timeout(requestTimeout).Namespace(quota.Namespace).Resource(quotaResource).Name(quota.Name).SubResource("status").Body(quota).Do(ctx).Error()
}

var (
	quotaLimitDesc   = describe("quota_limit_cards", "What a GPUQuota allows, of one model or of all if that is empty.", "namespace", "quota", "model")
	quotaUsedDesc    = describe("quota_used_cards", "What the namespace's bound pods hold of that.", "namespace", "quota", "model")
	quotaWaitingDesc = describe("quota_waiting_pods", "Pods that wait because a GPUQuota has no room for them.", "namespace", "quota")
)

func (s *server) collectQuotas(gauge func(*prometheus.Desc, float64, ...string)) {
	snapshot := s.ledger.Snapshot()
	waiting := s.allocator.Verdicts(snapshot).Waiting()
	for namespace, account := range snapshot.Accounts {
		for _, limit := range account.Limits() {
			gauge(quotaLimitDesc, limit.Allowed.Float(), namespace, limit.Quota, limit.Model)
			gauge(quotaUsedDesc, limit.Used.Float(), namespace, limit.Quota, limit.Model)
		}
		for _, q := range account.Quotas {
			gauge(quotaWaitingDesc, float64(waiting[client.ObjectKeyFromObject(q)]), namespace, q.Name)
		}
	}
}
