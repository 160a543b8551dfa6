package share

import "github.com/gpuslice/gpuslice/api/v1alpha1"

// Limits is the webhook's record of what a pod may use.
type Limits struct {
	// Containers holds each container that has a share, in the order in which
	// the kubelet starts them: init containers first.
	Containers []ContainerLimits `json:"containers"`
	// Models lists the card models that the pod accepts. Empty accepts all.
	Models []string `json:"models,omitempty"`
	// Ceiling is the part of the policy that can be checked only against a card.
	Ceiling Ceiling `json:"ceiling,omitzero"`
	// Enforcement is what happens past a share. An empty field means its default.
	Enforcement v1alpha1.Enforcement `json:"enforcement,omitzero"`
}

// ContainerLimits is one container's share.
type ContainerLimits struct {
	Name string `json:"name"`
	Share
}

// Ceiling bounds each container of a pod. A zero field sets no bound.
type Ceiling struct {
	// MemoryMiB bounds a container's memory, summed over its cards.
	MemoryMiB int64 `json:"memoryMiB,omitempty"`
	// MemoryFraction bounds the part of any one card's usable memory.
	MemoryFraction Fraction `json:"memoryFraction,omitzero"`
	// Models lists the card models that policy allows. A card must match both
	// this list and the pod's own.
	Models []string `json:"models,omitempty"`
}

// LimitsOf reads the Limits among a pod's annotations. It returns nil if there are none.
func LimitsOf(annotations map[string]string) (*Limits, error) {
	return decode[Limits](annotations, LimitsAnnotation)
}

// Encode returns the value of LimitsAnnotation.
func (l Limits) Encode() (string, error) { return encode(l) }

// Share returns the named container's share, if it has one.
func (l Limits) Share(container string) (Share, bool) {
	for _, c := range l.Containers {
		if c.Name == container {
			return c.Share, true
		}
	}
	return Share{}, false
}

// AcceptsModel reports whether both the pod and its policy accept a card's product name.
func (l Limits) AcceptsModel(product string) bool {
	return MatchesModel(l.Models, product) && MatchesModel(l.Ceiling.Models, product)
}

func (l Limits) validate() error {
	return validateContainers(l.Containers, func(c ContainerLimits) string { return c.Name })
}
