package extender

import (
	"context"
	"errors"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	extenderv1 "k8s.io/kube-scheduler/extender/v1"

	"github.com/gpuslice/gpuslice/extender/internal/autoscale"
	"github.com/gpuslice/gpuslice/extender/internal/ledger"
)

// preemptAttempts bounds how often victims are chosen anew because one of them cannot be evicted.
const preemptAttempts = 3

var errNodeCache = errors.New("the request has no node names: set nodeCacheCapable: true for this extender in the scheduler's configuration")

// podToPlace returns the record of a request's pod.
func podToPlace(pod *corev1.Pod) (*ledger.Pod, error) {
	switch {
	case pod == nil:
		return nil, errors.New("the request has no Pod")
	case pod.Spec.NodeName != "":
		return nil, errors.New("the request's Pod is already bound to node " + pod.Spec.NodeName)
	}
	return ledger.NewPod(pod), nil
}

// catchUp returns once the ledger is up to date enough to decide on the pod.
func (s *server) catchUp(ctx context.Context, pod *ledger.Pod) error {
	if err := s.awaitSync(ctx); err != nil || !pod.WantsCards() {
		return err
	}
	_, err := s.fence.acquire(ctx)
	return err
}

func (s *server) filter(ctx context.Context, args *extenderv1.ExtenderArgs) (extenderv1.ExtenderFilterResult, error) {
	pod, err := podToPlace(args.Pod)
	if err != nil {
		return extenderv1.ExtenderFilterResult{}, err
	}
	if err = errNodeCache; args.NodeNames != nil {
		err = s.catchUp(ctx, pod)
	}
	if err != nil {
		return extenderv1.ExtenderFilterResult{Error: err.Error()}, nil
	}
	// A refusal would make the pod Unschedulable, for which autoscalers buy nodes. After an
	// error the scheduler gives another reason, preempts nothing, and tries again within its backoff.
	if excess := s.allocator.PastQuota(pod); excess != nil {
		return extenderv1.ExtenderFilterResult{Error: excess.String()}, nil
	}
	choice := s.allocator.Hold(pod, *args.NodeNames)
	if n, confirmed := s.allocator.Confirm(pod, *args.NodeNames); confirmed {
		// The scheduler does not wait for the evictions.
		go func() { logNomination(ctx, s.write(context.WithoutCancel(ctx), n)) }()
	}
	if s.autoscaling {
		autoscale.MarkRefusals(choice.Refusals)
	}
	// These nodes passed the scheduler's own filters, so its preemption would find no victim
	// on them, and they are reported as unresolvable. The nominated node is the exception: the
	// scheduler keeps a nomination, and waits for the victims, only while that node is resolvable.
	result := extenderv1.ExtenderFilterResult{NodeNames: &choice.Nodes, FailedAndUnresolvableNodes: choice.Refusals}
	if nominated := args.Pod.Status.NominatedNodeName; choice.Refusals[nominated] != "" {
		result.FailedNodes = extenderv1.FailedNodesMap{nominated: choice.Refusals[nominated]}
		delete(result.FailedAndUnresolvableNodes, nominated)
	}
	return result, nil
}

func (s *server) prioritize(_ context.Context, args *extenderv1.ExtenderArgs) (extenderv1.HostPriorityList, error) {
	pod, err := podToPlace(args.Pod)
	if err != nil {
		return nil, err
	}
	if args.NodeNames == nil {
		return nil, errNodeCache
	}
	return s.evaluator.Score(s.ledger.Snapshot(), pod, *args.NodeNames), nil
}

func (s *server) preempt(ctx context.Context, args *extenderv1.ExtenderPreemptionArgs) (result extenderv1.ExtenderPreemptionResult, err error) {
	pod, err := podToPlace(args.Pod)
	if err != nil {
		return result, err
	}
	if args.NodeNameToVictims != nil {
		return result, errNodeCache
	}
	if err := s.catchUp(ctx, pod); err != nil {
		return result, unavailableError{err}
	}
	// JSON allows a null where the scheduler never sends one.
	maps.DeleteFunc(args.NodeNameToMetaVictims, func(_ string, v *extenderv1.MetaVictims) bool { return v == nil || slices.Contains(v.Pods, nil) })
	for range preemptAttempts {
		victims, hold := s.allocator.Preempt(pod, args.NodeNameToMetaVictims)
		if hold == nil || s.dryRunEvictions(ctx, hold) == nil {
			return extenderv1.ExtenderPreemptionResult{NodeNameToMetaVictims: victims}, nil
		}
		s.ledger.Forget(hold)
	}
	return result, nil
}
