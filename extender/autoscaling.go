package extender

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/uuid"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/leaderelection"
	"k8s.io/client-go/tools/leaderelection/resourcelock"
	"k8s.io/client-go/util/flowcontrol"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/extender/internal/autoscale"
	"github.com/gpuslice/gpuslice/extender/internal/ledger"
)

const (
	scaleUpInterval = 500 * time.Millisecond
	// scaleDownInterval is well under the 15 seconds after which Karpenter checks a decision again.
	scaleDownInterval = 2 * time.Second
	// electionInterval is the time between two attempts to lead.
	electionInterval = 2 * time.Second
)

// AutoscalingOptions configures the work with node autoscalers.
type AutoscalingOptions struct {
	// Template names the PodTemplate of stand-in pods, and the Lease of the replica that does
	// this work. Both are in the extender's namespace. Empty turns autoscaling off.
	Template    string
	MaxStandIns int
	// Backoff is how long no node is asked for a pod after one was of no use to it.
	Backoff time.Duration
}

func (o AutoscalingOptions) enabled() bool { return o.Template != "" }

func (o AutoscalingOptions) validate() error {
	var problems []error
	if o.enabled() && o.MaxStandIns < 1 {
		problems = append(problems, fmt.Errorf("--max-stand-ins is %d: use 1 or more", o.MaxStandIns))
	}
	if o.enabled() && (o.Backoff < time.Second || o.Backoff > 24*time.Hour) {
		problems = append(problems, fmt.Errorf("--scale-up-backoff is %v: use a time from 1s to 24h, such as 5m", o.Backoff))
	}
	return errors.Join(problems...)
}

// autoscaler carries out package autoscale's decisions, for one term as the leader. It is elected apart
// from the fence, which nobody holds while there is no GPU node for the scheduler to ask about.
type autoscaler struct {
	*server
	options   AutoscalingOptions
	namespace string
	// standIns holds whole pods, which are few.
	standIns cache.Store
	// retries keeps a write that is refused from being repeated in every round.
	retries *flowcontrol.Backoff
	resign  context.CancelCauseFunc
}

// autoscale does the work with node autoscalers whenever this replica leads, until ctx ends.
func (s *server) autoscale(ctx context.Context, namespace string, options AutoscalingOptions) {
	if !s.autoscaling {
		return
	}
	wait.UntilWithContext(ctx, func(parent context.Context) {
		ctx, resign := context.WithCancelCause(parent)
		defer resign(nil)
		a := &autoscaler{server: s, options: options, namespace: namespace, resign: resign, retries: flowcontrol.NewBackOff(time.Second, time.Minute)}
		if s.synced() != nil {
			return
		}
		if _, err := a.template(ctx); err == nil {
			leaderelection.RunOrDie(ctx, leaderelection.LeaderElectionConfig{
				Lock: templateLock{autoscaler: a, Interface: &resourcelock.LeaseLock{
					LeaseMeta: metav1.ObjectMeta{Namespace: namespace, Name: options.Template}, Client: s.client.CoordinationV1(),
					LockConfig: resourcelock.ResourceLockConfig{Identity: string(uuid.NewUUID())},
				}},
				LeaseDuration: 15 * time.Second, RenewDeadline: 10 * time.Second, RetryPeriod: electionInterval, ReleaseOnCancel: true,
				Callbacks: leaderelection.LeaderCallbacks{OnStartedLeading: a.lead, OnStoppedLeading: func() {}},
			})
		}
		if err := context.Cause(ctx); err != nil && parent.Err() == nil {
			log.FromContext(ctx).Error(err, "Autoscaling has stopped, and will be tried again")
		}
	}, electionInterval)
}

// templateLock keeps a standby that is about to be replaced from bringing back the Lease that the clean-up has removed.
type templateLock struct {
	resourcelock.Interface
	autoscaler *autoscaler
}

func (l templateLock) Create(ctx context.Context, record resourcelock.LeaderElectionRecord) error {
	if _, err := l.autoscaler.template(ctx); err != nil {
		return err
	}
	return l.Interface.Create(ctx, record)
}

// template reads the stand-ins' template, and ends the term if that fails. It is read before each round
// of writes, so that an extender which is about to be replaced does not undo the clean-up after it.
func (a *autoscaler) template(ctx context.Context) (*corev1.PodTemplate, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	template, err := a.client.CoreV1().PodTemplates(a.namespace).Get(ctx, a.options.Template, metav1.GetOptions{})
	if err != nil {
		a.resign(fmt.Errorf("reading the PodTemplate that --autoscaling-template names: %w", err))
	}
	return template, err
}

func (a *autoscaler) lead(ctx context.Context) {
	standIns, informer := cache.NewInformerWithOptions(cache.InformerOptions{
		ObjectType: &corev1.Pod{}, Handler: cache.ResourceEventHandlerFuncs{},
		ListerWatcher: cache.NewFilteredListWatchFromClient(a.client.CoreV1().RESTClient(), "pods", a.namespace,
			func(o *metav1.ListOptions) { o.LabelSelector = share.StandInLabel }),
	})
	a.standIns = standIns
	go informer.RunWithContext(ctx)
	if !cache.WaitForCacheSync(ctx.Done(), informer.HasSynced) {
		return
	}
	var nominations autoscale.Nominations
	var scaleDown autoscale.ScaleDown
	go wait.UntilWithContext(ctx, func(ctx context.Context) { a.scaleUp(ctx, &nominations) }, scaleUpInterval)
	wait.UntilWithContext(ctx, func(ctx context.Context) { a.scaleDown(ctx, &scaleDown) }, scaleDownInterval)
}

// waiters returns the share pods that wait, in the scheduler's order.
func (a *autoscaler) waiters(snapshot *ledger.Snapshot) (withinQuota, pastQuota []*ledger.Pod) {
	past := sets.New[types.UID]()
	for _, v := range a.allocator.Verdicts(snapshot) {
		if v.Excess != nil {
			past.Insert(v.Pod.UID)
		}
	}
	for _, pod := range a.allocator.Waiters() {
		if past.Has(pod.UID) {
			pastQuota = append(pastQuota, pod)
		} else if pod.Constraints.Invalid == "" {
			withinQuota = append(withinQuota, pod)
		}
	}
	return withinQuota, pastQuota
}

func (a *autoscaler) scaleUp(ctx context.Context, nominations *autoscale.Nominations) {
	standIns := map[types.UID]*corev1.Pod{}
	for _, item := range a.standIns.List() {
		pod := item.(*corev1.Pod)
		standIns[types.UID(pod.Labels[share.StandInLabel])] = pod
	}
	snapshot, now := a.ledger.Snapshot(), time.Now()
	waiters, pastQuota := a.waiters(snapshot)
	plan := autoscale.ScaleUp{MaxStandIns: a.options.MaxStandIns, Backoff: a.options.Backoff}.Plan(snapshot, waiters, sets.KeySet(standIns), now)
	for _, pod := range pastQuota {
		plan.Verdicts = append(plan.Verdicts, autoscale.PastQuota(pod))
	}

	var first, then batch
	for _, v := range plan.Verdicts {
		if v.Reason == autoscale.ReasonStandIn {
			a.keepStandIn(&then, v, standIns[v.Pod.UID], now)
			delete(standIns, v.Pod.UID)
		} else {
			a.tell(&first, v, now)
		}
	}
	for _, pod := range standIns {
		first.add("delete "+pod.Name, func(ctx context.Context, _ *corev1.PodTemplate) error { return a.deleteStandIn(ctx, pod) })
	}
	for _, pod := range nominations.Stale(snapshot, waiters, now) {
		first.add("withdraw "+pod.String(), func(ctx context.Context, _ *corev1.PodTemplate) error { return a.withdraw(ctx, pod) })
	}
	for pod := range plan.Repel {
		a.patch(&first, pod.NamespacedName, autoscale.RepelPatch(pod))
	}
	a.editNodes(&first, plan.NoCards.UnsortedList(), autoscale.TaintNoCards)
	a.editNodes(&then, plan.Started, autoscale.LiftTaints)
	// A write that one pod refuses must not hold up the others, or keep a node from starting.
	a.send(ctx, first)
	a.send(ctx, then)
}

func (a *autoscaler) scaleDown(ctx context.Context, planner *autoscale.ScaleDown) {
	snapshot := a.ledger.Snapshot()
	waiters, _ := a.waiters(snapshot)
	block, unblock := planner.Plan(snapshot, waiters, time.Now())
	var first, then batch
	a.editNodes(&first, block, autoscale.Block)
	a.editNodes(&then, unblock, autoscale.Unblock)
	// A node may go only while those that are to take its shares stay.
	if a.send(ctx, first) {
		a.send(ctx, then)
	}
	a.retries.GC()
}

var (
	scaleUpDesc = describe("scale_up_pods", "With autoscaling: waiting pods, by the reason of their condition gpuslice.dev/ScaleUp.", "reason")
	blockedDesc = describe("scale_down_blocked_nodes", "With autoscaling: nodes that autoscalers must keep, as their shares might find no other card.")
)

func (s *server) collectAutoscaling(gauge func(*prometheus.Desc, float64, ...string)) {
	if !s.autoscaling {
		return
	}
	pods := map[string]float64{}
	for _, pod := range s.allocator.Waiters() {
		if told := pod.Scaling.ScaleUp; told != nil {
			pods[told.Reason]++
		}
	}
	for _, reason := range autoscale.Reasons {
		gauge(scaleUpDesc, pods[reason], reason)
	}
	var blocked float64
	for n := range s.ledger.Snapshot().Nodes {
		blocked += oneIf(n.Node != nil && n.Node.Scaling.Annotated)
	}
	gauge(blockedDesc, blocked)
}
