package mutate

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/webhook/internal/policy"
)

// kueueMarks are labels and annotations that Kueue puts on the pods which it has admitted.
var kueueMarks = []string{"kueue.x-k8s.io/managed", "kueue.x-k8s.io/podset", "kueue.x-k8s.io/workload"}

// Resize checks an update that changes the resize annotation, and writes what it accepts in the
// record of limits. The record is made from the stored one, whatever the update has put in its place.
func Resize(pod, stored *corev1.Pod, effective *policy.Effective, quotas []corev1.ResourceQuota) Result {
	text, asks := pod.Annotations[share.ResizeAnnotation]
	if before, asked := stored.Annotations[share.ResizeAnnotation]; text == before && asks == asked {
		return Result{Pod: pod}
	}
	m := newMutator(pod, nil, effective, HandOver{})
	r := resizer{mutator: m, stored: stored, quotas: quotas}
	if err := r.resize(); err != nil {
		m.refuse(m.annotationPath(share.ResizeAnnotation), text, "%s", Printable(err.Error()))
	}
	if len(m.Refusals) == 0 {
		m.Pod = m.pod
	}
	return m.Result
}

type resizer struct {
	*mutator
	stored *corev1.Pod
	quotas []corev1.ResourceQuota
}

func (r resizer) resize() error {
	sizes, err := share.SizesOf(r.pod.Annotations)
	if err != nil {
		return err
	}
	limits, err := share.LimitsOf(r.stored.Annotations)
	switch _, forged := r.pod.Annotations[share.LimitsAnnotation]; {
	case err != nil:
		return err
	case limits == nil && sizes == nil && !forged:
		return nil
	case limits == nil:
		return errors.New("the pod has no share to resize: create it again with one")
	}
	next := *limits
	if next.Resize = nil; sizes != nil {
		if next.Resize, err = r.accept(sizes, limits); err != nil {
			return err
		}
	}
	record, err := next.Encode()
	if err != nil {
		return err
	}
	if r.pod.Annotations[share.LimitsAnnotation] != record {
		metav1.SetMetaDataAnnotation(&r.pod.ObjectMeta, share.LimitsAnnotation, record)
		r.change("annotation "+share.ResizeAnnotation, "recorded the resize in annotation %s", share.LimitsAnnotation)
	}
	if refusal := CheckAnnotationSize(r.pod, &next, nil); refusal != nil && sizes != nil {
		r.Refusals = append(r.Refusals, refusal)
	}
	return nil
}

func (r resizer) accept(sizes share.Sizes, limits *share.Limits) (*share.Resize, error) {
	switch phase := r.stored.Status.Phase; {
	case r.stored.Spec.NodeName == "":
		return nil, errors.New("the pod has no card yet: wait until it has, or create it again with the share that it needs")
	case phase == corev1.PodSucceeded || phase == corev1.PodFailed || r.stored.DeletionTimestamp != nil:
		return nil, errors.New("the pod has ended or is being deleted")
	}
	shares, err := sizes.Shares(limits)
	if err != nil {
		return nil, err
	}
	next := *limits
	next.Resize = &share.Resize{
		Subject: share.ResizeSubject(r.pod.Annotations), Containers: shares,
		Ceiling: share.Ceiling{MemoryMiB: r.policy.MaxMemoryMiB.Value, MemoryFraction: r.policy.MaxFraction.Value},
	}
	for _, c := range shares {
		// No rule stands in the way of giving room back.
		if original, _ := limits.Share(c.Name); c.Share == original || c.Within(limits.Resized(c.Name)) {
			continue
		}
		if err := cmp.Or(r.policy.Allows(c.Share), r.checkLimitRanges(c.Name, &next), r.checkCounted()); err != nil {
			return nil, fmt.Errorf("container %s: %w", c.Name, err)
		}
		if dryRun := r.policy.DryRun; dryRun != nil && dryRun.Allows(c.Share) != nil {
			r.warn("dry run, would be refused: container %s: %v", c.Name, dryRun.Allows(c.Share))
		}
	}
	return next.Resize, nil
}

// checkLimitRanges holds a resized container, and its pod, to the maximums that the API server checks only in the spec.
func (r resizer) checkLimitRanges(container string, limits *share.Limits) error {
	for _, item := range r.policy.LimitRanges {
		for _, name := range share.ResourceNames() {
			var total resource.Quantity
			for _, c := range limits.Containers {
				if item.Type == corev1.LimitTypePod || item.Type == corev1.LimitTypeContainer && c.Name == container {
					total.Add(limits.Resized(c.Name).Resources()[name])
				}
			}
			if most, bounded := item.Max[name]; bounded && exceeds(total, most) {
				return fmt.Errorf("%s of %s is past a LimitRange's max of %s for a %s: ask for less, or ask an admin to raise it", &total, name, &most, item.Type)
			}
		}
	}
	return nil
}

// checkCounted refuses growth behind the back of a quota that reads the pod's spec, which a resize cannot change.
func (r resizer) checkCounted() error {
	const fix = "counts only the request that the pod was created with: create the pod again with the larger share"
	for _, quota := range r.quotas {
		for _, name := range []corev1.ResourceName{share.ResourceMemory, share.ResourceCompute} {
			if hard, found := quota.Spec.Hard[corev1.DefaultResourceRequestsPrefix+name]; found {
				return fmt.Errorf("ResourceQuota %s limits %s to %s, and %s, or ask an admin for a GPUQuota in its place", quota.Name, name, &hard, fix)
			}
		}
	}
	if slices.ContainsFunc(kueueMarks, func(key string) bool {
		return metav1.HasLabel(r.stored.ObjectMeta, key) || metav1.HasAnnotation(r.stored.ObjectMeta, key)
	}) {
		return errors.New("the pod was admitted by Kueue, which " + fix)
	}
	return nil
}

// dropResize removes the annotation from a new pod, such as the copy of one that was resized.
func (m *mutator) dropResize() {
	if _, found := m.pod.Annotations[share.ResizeAnnotation]; found {
		delete(m.pod.Annotations, share.ResizeAnnotation)
		m.change("only a pod that has its cards can be resized", "removed annotation %s", share.ResizeAnnotation)
		m.warn("annotation %s is dropped from a new pod, which starts with the share that it requests", share.ResizeAnnotation)
	}
}
