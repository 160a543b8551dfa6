package ledger

import (
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/extender/internal/pack"
)

// resources holds those of a node's totals that the ledger tracks, in the scheduler's units.
type resources [shareMemory + 1]int64

const (
	cpuMilli = iota
	memory
	podCount
	shareCompute
	shareMemory
)

func resourcesOf(list corev1.ResourceList) resources {
	return resources{
		cpuMilli:     list.Cpu().MilliValue(),
		memory:       list.Memory().Value(),
		podCount:     list.Pods().Value(),
		shareCompute: list.Name(share.ResourceCompute, "").Value(),
		shareMemory:  list.Name(share.ResourceMemory, "").Value(),
	}
}

func (r resources) host() pack.Host {
	return pack.Host{CPUMilli: r[cpuMilli], MemoryMiB: r[memory] / share.MiB}
}

// HasTotalsFor reports whether the node's totals have room for a pod once some others have left.
// As the scheduler does, it counts the pods nominated here that the pod does not outrank.
func (n *NodeInfo) HasTotalsFor(pod *Pod, absent []*Pod) bool {
	if n.Node == nil {
		return false
	}
	free := n.Node.allocatable
	take := func(p *Pod) {
		if !p.Is(pod) && !slices.ContainsFunc(absent, p.Is) {
			for i, amount := range p.requests {
				free[i] -= amount
			}
		}
	}
	for _, p := range n.Pods {
		take(p)
	}
	for _, a := range n.Assumed {
		take(a.Pod)
	}
	for _, p := range n.nominated {
		if p.Priority >= pod.Priority && !n.Assumes(p.UID) {
			take(p)
		}
	}
	for i, amount := range pod.requests {
		if amount > 0 && amount > free[i] {
			return false
		}
	}
	return true
}
