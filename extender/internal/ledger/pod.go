package ledger

import (
	"slices"
	"strconv"
	"unique"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	resourcehelper "k8s.io/component-helpers/resource"
	schedulinghelper "k8s.io/component-helpers/scheduling/corev1"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/api/v1alpha1"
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

// Ref names one version of one pod.
type Ref struct {
	types.NamespacedName
	UID     types.UID
	Version Version
}

// Pod is the little that the ledger keeps of a pod.
type Pod struct {
	Ref
	// node is empty until the pod is bound.
	node     string
	priority int32
	// ours marks a pod that the extender places.
	ours bool
	// leaving marks a pod that is being deleted, and ended one that will never run again.
	leaving, ended bool
	// repels marks a pod with required anti-affinity, which may be what keeps another off its node.
	repels bool
	// unreadable marks a bound pod whose allocation cannot be read.
	unreadable bool
	host       pack.Host
	// booked is what a bound pod holds, and labels are kept if that is anything.
	booked []share.Grant
	labels labelList
	demand *pack.Demand
	// wish is nil once the pod is bound.
	wish *wish
}

// NewPod digests a pod.
func NewPod(pod *corev1.Pod) *Pod {
	requests := resourcehelper.PodRequests(pod, resourcehelper.PodResourcesOptions{})
	limits, fault := limitsOf(pod, requests)
	p := &Pod{
		Ref: Ref{
			NamespacedName: types.NamespacedName{Namespace: intern(pod.Namespace), Name: pod.Name},
			UID:            pod.UID,
			Version:        ParseVersion(pod.ResourceVersion),
		},
		node:     intern(pod.Spec.NodeName),
		priority: schedulinghelper.PodPriority(pod),
		ours:     limits != nil || pod.Spec.SchedulerName == share.ProfilePack || pod.Spec.SchedulerName == share.ProfileSpread,
		leaving:  pod.DeletionTimestamp != nil,
		ended:    pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed,
		repels:   repels(pod.Spec.Affinity),
		host:     hostOf(requests),
	}
	p.demand = pack.NewDemand(limits, &pod.Spec, p.host)
	if p.node == "" {
		p.wish = newWish(pod, requests)
		p.wish.fault = fault
		if limits != nil {
			p.wish.shares = true
			p.wish.warns = limits.Enforcement.Memory == v1alpha1.MemoryWarn
		}
		return p
	}
	allocation, err := share.AllocationOf(pod.Annotations)
	if p.unreadable = err != nil; allocation != nil && err == nil {
		for uuid, use := range allocation.Booked(&pod.Spec) {
			p.booked = append(p.booked, share.Grant{UUID: intern(uuid), Use: use})
		}
		p.labels = newLabelList(pod.Labels)
	}
	return p
}

// Shares reports whether the pod is to be given cards.
func (p *Pod) Shares() bool { return p.wish != nil && p.wish.shares }

// place returns the node to which the pod is bound or nominated, if any.
func (p *Pod) place() string {
	if p.wish != nil {
		return p.wish.nominated
	}
	return p.node
}

// limitsOf returns the pod's limits, or else why the pod cannot be placed, or neither if it wants no card.
func limitsOf(pod *corev1.Pod, requests corev1.ResourceList) (limits *share.Limits, fault string) {
	const fix = "check that the gpuslice webhook runs and covers this namespace and create the pod again"
	limits, err := share.LimitsOf(pod.Annotations)
	switch {
	case err != nil:
		return nil, "the pod's share cannot be read (" + err.Error() + "): " + fix
	case limits == nil && slices.ContainsFunc(share.ResourceNames(), func(name corev1.ResourceName) bool {
		amount := requests[name]
		return !amount.IsZero()
	}):
		return nil, "the pod asks for a share but has no annotation " + share.LimitsAnnotation + ": " + fix
	}
	return limits, ""
}

func hostOf(resources corev1.ResourceList) pack.Host {
	return pack.Host{CPUMilli: resources.Cpu().MilliValue(), MemoryMiB: resources.Memory().Value() / share.MiB}
}

func repels(affinity *corev1.Affinity) bool {
	return affinity != nil && affinity.PodAntiAffinity != nil &&
		len(affinity.PodAntiAffinity.RequiredDuringSchedulingIgnoredDuringExecution) > 0
}

// intern shares the bytes of strings that many records repeat.
func intern(s string) string { return unique.Make(s).Value() }

// labelList holds labels in a fraction of a map's memory.
type labelList []struct{ key, value unique.Handle[string] }

func newLabelList(set map[string]string) labelList {
	list := make(labelList, len(set))
	i := 0
	for key, value := range set {
		list[i].key, list[i].value = unique.Make(key), unique.Make(value)
		i++
	}
	return list
}

func (list labelList) set() labels.Set {
	set := make(labels.Set, len(list))
	for _, label := range list {
		set[label.key.Value()] = label.value.Value()
	}
	return set
}
