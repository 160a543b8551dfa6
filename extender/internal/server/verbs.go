package server

import (
	"context"
	"errors"
	"maps"
	"slices"

	"github.com/goccy/go-json"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	extenderv1 "k8s.io/kube-scheduler/extender/v1"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/gpuslice/gpuslice/extender/internal/disruption"
	"github.com/gpuslice/gpuslice/extender/internal/ledger"
	"github.com/gpuslice/gpuslice/extender/internal/metrics"
	"github.com/gpuslice/gpuslice/extender/internal/queue"
)

var errNodeCache = errors.New("the request has no node names: set nodeCacheCapable: true for this extender in the scheduler's configuration")

// request is the arguments of filter, prioritize and preempt.
type request struct {
	Pod       json.RawMessage
	NodeNames *[]string
	// NodeNameToVictims comes in place of the next from a scheduler that does not know of our node cache.
	NodeNameToVictims     map[string]struct{}
	NodeNameToMetaVictims map[string]*extenderv1.MetaVictims
}

// podToPlace returns the record of a request's pod. The watch has mostly shown that version, so it need not be read again.
func (s Server) podToPlace(args *request) (*ledger.Pod, error) {
	var named struct {
		Metadata struct{ UID, ResourceVersion string }
	}
	if json.Unmarshal(args.Pod, &named) == nil {
		known := s.Ledger.Pod(types.UID(named.Metadata.UID))
		if known != nil && !known.Bound() && known.Version.String() == named.Metadata.ResourceVersion {
			return known, nil
		}
	}
	var pod *corev1.Pod
	if err := json.Unmarshal(args.Pod, &pod); err != nil || pod == nil {
		return nil, errors.Join(errors.New("the request has no Pod"), err)
	}
	if pod.Spec.NodeName != "" {
		return nil, errors.New("the request's Pod is already bound to node " + pod.Spec.NodeName)
	}
	return ledger.NewPod(pod), nil
}

// catchUp returns once the ledger is up to date enough to decide on the pod.
func (s Server) catchUp(ctx context.Context, pod *ledger.Pod) error {
	if err := s.Watches.AwaitSync(ctx); err != nil || !pod.WantsCards() {
		return err
	}
	return s.Committer.Lead(ctx)
}

func (s Server) filter(ctx context.Context, args *request) (extenderv1.ExtenderFilterResult, error) {
	pod, err := s.podToPlace(args)
	if err != nil {
		return extenderv1.ExtenderFilterResult{}, err
	}
	err = errNodeCache
	if args.NodeNames != nil {
		err = s.catchUp(ctx, pod)
	}
	if err != nil {
		return extenderv1.ExtenderFilterResult{Error: err.Error()}, nil
	}
	choice := s.Queue.Filter(pod, *args.NodeNames)
	if choice.Wait != "" {
		// A refusal would make the pod Unschedulable, for which autoscalers buy nodes. After an
		// error the scheduler gives another reason, preempts nothing, and tries again within its backoff.
		return extenderv1.ExtenderFilterResult{Error: choice.Wait}, nil
	}
	for node := range choice.Refusals {
		choice.Refusals[node] += ledger.RefusalMark
	}
	// These nodes passed the scheduler's own filters, so its preemption would find no victim
	// on them, and they are reported as unresolvable. The nominated node is the exception: the
	// scheduler keeps a nomination, and waits for the victims, only while that node is resolvable.
	result := extenderv1.ExtenderFilterResult{NodeNames: &choice.Nodes, FailedAndUnresolvableNodes: choice.Refusals}
	if nominated := pod.Constraints.NominatedNode; choice.Refusals[nominated] != "" {
		result.FailedNodes = extenderv1.FailedNodesMap{nominated: choice.Refusals[nominated]}
		delete(result.FailedAndUnresolvableNodes, nominated)
	}
	return result, nil
}

func (s Server) prioritize(_ context.Context, args *request) (extenderv1.HostPriorityList, error) {
	pod, err := s.podToPlace(args)
	if err != nil {
		return nil, err
	}
	if args.NodeNames == nil {
		return nil, errNodeCache
	}
	return s.Queue.Score(pod, *args.NodeNames), nil
}

// preempt lets the scheduler evict nobody for a share pod. The queue does that, on one of the nodes that the scheduler proposes.
func (s Server) preempt(ctx context.Context, args *request) (result extenderv1.ExtenderPreemptionResult, err error) {
	pod, err := s.podToPlace(args)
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
	if !pod.WantsCards() && pod.Constraints.Invalid == "" {
		return extenderv1.ExtenderPreemptionResult{NodeNameToMetaVictims: args.NodeNameToMetaVictims}, nil
	}
	var sites []disruption.Site
	for node, victims := range args.NodeNameToMetaVictims {
		site := disruption.Site{Node: node}
		for _, victim := range victims.Pods {
			site.Proposed = append(site.Proposed, types.UID(victim.UID))
		}
		sites = append(sites, site)
	}
	s.Queue.Offer(pod, sites)
	return result, nil
}

func (s Server) bind(ctx context.Context, args *extenderv1.ExtenderBindingArgs) (extenderv1.ExtenderBindingResult, error) {
	if args.PodNamespace == "" || args.PodName == "" || args.PodUID == "" || args.Node == "" {
		return extenderv1.ExtenderBindingResult{}, errors.New("PodNamespace, PodName, PodUID and Node are all required")
	}
	err := s.Watches.AwaitSync(ctx)
	if err == nil {
		err = s.Committer.Bind(ctx, args)
	}
	switch {
	case err == nil:
		metrics.Binds.WithLabelValues("bound").Inc()
		return extenderv1.ExtenderBindingResult{}, nil
	case errors.Is(err, queue.ErrNoRoom):
		metrics.Binds.WithLabelValues("refused").Inc()
	default:
		metrics.Binds.WithLabelValues("failed").Inc()
	}
	log.FromContext(ctx).Info("Did not bind", "pod", args.PodNamespace+"/"+args.PodName, "node", args.Node, "reason", err.Error())
	return extenderv1.ExtenderBindingResult{Error: err.Error()}, nil
}
