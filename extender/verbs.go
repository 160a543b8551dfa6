package extender

import (
	"context"
	"errors"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	extenderv1 "k8s.io/kube-scheduler/extender/v1"

	"github.com/gpuslice/gpuslice/extender/internal/ledger"
)

var errNodeCache = errors.New("the request has no node names: set nodeCacheCapable: true for this extender in the scheduler's configuration")

// podToPlace digests the pod of a request.
func podToPlace(pod *corev1.Pod) (*ledger.Pod, error) {
	switch {
	case pod == nil:
		return nil, errors.New("the request has no Pod")
	case pod.Spec.NodeName != "":
		return nil, errors.New("the request's Pod is already bound to node " + pod.Spec.NodeName)
	}
	return ledger.NewPod(pod), nil
}

// catchUp returns once the ledger is fit to decide on the pod.
func (s *server) catchUp(ctx context.Context, pod *ledger.Pod) error {
	if err := s.awaitSync(ctx); err != nil || !pod.Shares() {
		return err
	}
	// With no pod waiting, this one is gone. Answering does no harm, since only bind books.
	if _, err := s.baton.hold(ctx); !errors.Is(err, errNothingWaits) {
		return err
	}
	return nil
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
	choice := s.books.Choose(pod, *args.NodeNames)
	// These nodes passed the scheduler's own filters, so its preemption would
	// find no victim on them: the ledger does that. But it keeps a nomination,
	// and waits for the victims to go, only while that node counts as resolvable.
	result := extenderv1.ExtenderFilterResult{NodeNames: &choice.Nodes, FailedAndUnresolvableNodes: choice.Refusals}
	if nominated := args.Pod.Status.NominatedNodeName; choice.Refusals[nominated] != "" {
		result.FailedNodes = extenderv1.FailedNodesMap{nominated: choice.Refusals[nominated]}
		delete(result.FailedAndUnresolvableNodes, nominated)
	}
	if choice.Nodes == nil {
		result.NodeNames = &[]string{}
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
	names := *args.NodeNames
	list := make(extenderv1.HostPriorityList, len(names))
	for i, rank := range s.books.Rank(pod, names, extenderv1.MaxExtenderPriority) {
		list[i] = extenderv1.HostPriority{Host: names[i], Score: rank}
	}
	return list, nil
}

func (s *server) preempt(ctx context.Context, args *extenderv1.ExtenderPreemptionArgs) (extenderv1.ExtenderPreemptionResult, error) {
	result := extenderv1.ExtenderPreemptionResult{NodeNameToMetaVictims: map[string]*extenderv1.MetaVictims{}}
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
	proposed := make(map[string]ledger.Victims, len(args.NodeNameToMetaVictims))
	for node, meta := range args.NodeNameToMetaVictims {
		if meta == nil {
			continue
		}
		victims := ledger.Victims{Violations: meta.NumPDBViolations}
		for _, victim := range meta.Pods {
			if victim != nil {
				victims.Pods = append(victims.Pods, types.UID(victim.UID))
			}
		}
		proposed[node] = victims
	}
	for node, victims := range s.books.Correct(pod, proposed) {
		meta := &extenderv1.MetaVictims{NumPDBViolations: victims.Violations}
		for _, uid := range victims.Pods {
			meta.Pods = append(meta.Pods, &extenderv1.MetaPod{UID: string(uid)})
		}
		result.NodeNameToMetaVictims[node] = meta
	}
	return result, nil
}
