package cluster

import (
	"k8s.io/apimachinery/pkg/api/meta"

	"github.com/gpuslice/gpuslice/api/v1alpha1"
)

// Unwatched returns a function that says why no agent watches a node's shares. It returns
// nothing for a node whose agent does, and for every node if the GPUNodes could not be read.
func (s *Snapshot) Unwatched() func(node string) string {
	reasons := map[string]string{}
	for _, node := range s.GPUNodes {
		reasons[node.Name] = ""
		if ready := meta.FindStatusCondition(node.Status.Conditions, v1alpha1.GPUNodeReady); ready != nil {
			reasons[node.Name] = ready.Reason
		}
	}
	return func(node string) string {
		switch reason, published := reasons[node]; {
		case !published && s.AllCards:
			return "node " + node + " has no GPUNode, so no agent runs there"
		case reason == v1alpha1.ReasonAgentStopped:
			return "the agent of node " + node + " has stopped"
		case reason == v1alpha1.ReasonAgentSilent:
			return "the agent of node " + node + " is silent"
		}
		return ""
	}
}
