package mutate

import (
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuslice/gpuslice/api/share"
)

const (
	maxDryRunSize = 4 << 10
	// maxFindings bounds each list of the record before it is cut to size.
	maxFindings = 64
)

// tryDryRunPolicies warns of what the dry-run policies would do with the submitted pod, and records
// that on the admitted one, since nobody sees the warnings of a pod that a controller makes.
//
// Only the first pass sees the request as it was written. A later one keeps that pass's record,
// and adds to it only if another webhook has since given the pod a GPU or a container.
func (m *mutator) tryDryRunPolicies(submitted *corev1.Pod) {
	record, err := share.DryRunOf(submitted.Annotations)
	repeated := err == nil && record != nil && maps.Equal(record.Policies, m.policy.DryRunPolicies)
	if !repeated {
		record = &share.DryRun{Policies: m.policy.DryRunPolicies}
	}
	dryRun := newMutator(submitted, m.root, m.policy.DryRun, m.handOver)
	switch {
	case !repeated, m.GPU && !record.GPU:
		dryRun.admit()
	case record.Containers != len(m.containers):
		dryRun.sizeSidecars()
	}
	m.addFindings(record, dryRun.Result)
	record.Containers, record.GPU = len(m.containers), m.GPU
	// A pod that neither set of policies touches stays as it is.
	if repeated || m.GPU || len(m.Changes)+len(record.Refusals)+len(record.Changes)+len(record.Warnings) > 0 {
		m.writeDryRun(record)
	}
}

// addFindings adds what only the dry run has led to.
func (m *mutator) addFindings(record *share.DryRun, dryRun Result) {
	add := func(list *[]string, verb, line string) {
		m.warn("dry run, would %s: %s", verb, line)
		if line = oneLine(line); len(*list) <= maxFindings && !slices.Contains(*list, line) {
			*list = append(*list, line)
		}
	}
	for _, refusal := range dryRun.Refusals {
		add(&record.Refusals, "be refused", refusal.Error())
	}
	if len(dryRun.Refusals) > 0 {
		return
	}
	applied := make(map[Change]bool, len(m.Changes))
	for _, change := range m.Changes {
		applied[change] = true
	}
	for _, change := range dryRun.Changes {
		if !applied[change] {
			add(&record.Changes, "change", change.String())
		}
	}
	for _, warning := range dryRun.Warnings {
		if !slices.Contains(m.Warnings, warning) {
			add(&record.Warnings, "warn", warning)
		}
	}
}

// writeDryRun takes only the room that all else has left, so that a dry run never gets a pod refused.
func (m *mutator) writeDryRun(record *share.DryRun) {
	room := min(bytesLeft(m.pod, m.Limits)-len(share.DryRunAnnotation), maxDryRunSize)
	lists := []*[]string{&record.Changes, &record.Warnings, &record.Refusals}
	for _, list := range lists {
		if len(*list) > maxFindings {
			*list, record.Truncated = (*list)[:maxFindings], true
		}
	}
	for {
		if text, err := record.Encode(); err == nil && len(text) <= room {
			metav1.SetMetaDataAnnotation(&m.pod.ObjectMeta, share.DryRunAnnotation, text)
			return
		}
		// The first line of a list says the most, and a list that was emptied would say that there was nothing.
		i := slices.IndexFunc(lists, func(list *[]string) bool { return len(*list) > 1 })
		if i < 0 {
			m.warn("the dry run is not recorded, as there is no room for the annotation %s", share.DryRunAnnotation)
			return
		}
		*lists[i], record.Truncated = (*lists[i])[:len(*lists[i])-1], true
	}
}
