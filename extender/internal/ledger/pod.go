package ledger

import (
	"slices"
	"strconv"
	"strings"
	"unique"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	resourcehelper "k8s.io/component-helpers/resource"
	schedulinghelper "k8s.io/component-helpers/scheduling/corev1"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/extender/internal/pack"
)

// Version is a resource version. Kubernetes orders those of one resource as numbers.
type Version uint64

// ParseVersion reads a resource version. An object that was never stored has version zero.
func ParseVersion(text string) Version {
	version, _ := strconv.ParseUint(text, 10, 64)
	return Version(version)
}

// String returns the version as the API server writes it.
func (v Version) String() string { return strconv.FormatUint(uint64(v), 10) }

// Pod is what the ledger keeps of one version of a pod.
type Pod struct {
	types.NamespacedName
	UID     types.UID
	Version Version
	// node is empty until the pod is bound.
	node     string
	Priority int32
	// Managed marks a pod that the extender places.
	Managed bool
	// Terminating marks a pod that is being deleted, and Ended one that will never run again.
	Terminating, Ended bool
	// AntiAffinity marks a pod with required anti-affinity, which may be what keeps another off its node.
	AntiAffinity bool
	// unreadable marks a bound pod whose allocation cannot be read.
	unreadable bool
	cardLostAt int64
	requests   resources
	// mostOfACard is what a quota counts for each of the pod's cards whose size is unknown.
	mostOfACard pack.Cards
	// Booked is what a bound pod holds, in the order of the UUIDs.
	Booked []share.Grant
	// Resize is nil unless one is unfinished.
	Resize *Resize
	// labels are kept as one string, which takes a fraction of a map's memory and is shared by replicas.
	labels unique.Handle[string]
	// controller is kept only for a share pod.
	controller controller
	// Demand and Constraints are nil for the ledger's bound pods.
	Demand      *pack.Demand
	Constraints *Constraints
	// Scaling is nil but for share pods from the watch, with autoscaling on.
	Scaling *PodScaling
}

// NewPod returns the record of a pod.
func NewPod(pod *corev1.Pod) *Pod {
	requests := resourcehelper.PodRequests(pod, resourcehelper.PodResourcesOptions{UseStatusResources: true})
	limits, err := share.LimitsOf(pod.Annotations)
	p := &Pod{
		NamespacedName: types.NamespacedName{Namespace: intern(pod.Namespace), Name: pod.Name},
		UID:            pod.UID,
		Version:        ParseVersion(pod.ResourceVersion),
		node:           intern(pod.Spec.NodeName),
		Priority:       schedulinghelper.PodPriority(pod),
		Managed:        limits != nil || pod.Spec.SchedulerName == share.ProfilePack || pod.Spec.SchedulerName == share.ProfileSpread,
		Terminating:    pod.DeletionTimestamp != nil,
		Ended:          pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed,
		AntiAffinity:   hasAntiAffinity(pod.Spec.Affinity),
		requests:       resourcesOf(requests),
		labels:         unique.Make(labels.Set(pod.Labels).String()),
	}
	if limits != nil {
		p.controller = controllerOf(pod)
	}
	p.requests[podCount] = 1
	p.Demand = pack.NewDemand(limits, &pod.Spec, p.requests.host())
	p.mostOfACard = p.Demand.MostOfACard()
	if !p.Bound() {
		p.Constraints = newConstraints(pod, requests, limits, err)
		return p
	}
	allocation, err := share.AllocationOf(pod.Annotations)
	if p.unreadable = err != nil; allocation != nil && err == nil {
		for uuid, use := range allocation.Booked(&pod.Spec) {
			p.Booked = append(p.Booked, share.Grant{UUID: intern(uuid), Use: use})
		}
		slices.SortFunc(p.Booked, func(a, b share.Grant) int { return strings.Compare(a.UUID, b.UUID) })
		p.cardLostAt, p.Resize = cardLostAt(pod), newResize(pod, limits, allocation)
		if allocation.Revision > 0 {
			p.mostOfACard = pack.WholeCard
		}
	}
	return p
}

// Is reports whether two records are of the same pod.
func (p *Pod) Is(other *Pod) bool { return p.UID == other.UID }

// Bound reports whether the pod has a node.
func (p *Pod) Bound() bool { return p.node != "" }

// WantsCards reports whether the pod is yet to be bound, and has a share.
func (p *Pod) WantsCards() bool { return !p.Bound() && p.Constraints.hasShare }

// location returns the node to which the pod is bound or nominated, if any.
func (p *Pod) location() string {
	if p.Bound() {
		return p.node
	}
	return p.Constraints.NominatedNode
}

func (p *Pod) labelSet() labels.Set {
	set := labels.Set{}
	for pair := range strings.SplitSeq(p.labels.Value(), ",") {
		if key, value, found := strings.Cut(pair, "="); found {
			set[key] = value
		}
	}
	return set
}

func hasAntiAffinity(affinity *corev1.Affinity) bool {
	return affinity != nil && affinity.PodAntiAffinity != nil &&
		len(affinity.PodAntiAffinity.RequiredDuringSchedulingIgnoredDuringExecution) > 0
}

// intern shares the bytes of strings that many records repeat.
func intern(s string) string { return unique.Make(s).Value() }
