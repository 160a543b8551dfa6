package report

import (
	"cmp"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/cli-runtime/pkg/printers"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/cmd/kubectl-gpuslice/internal/cluster"
)

// Audit is what dry-run policies would have done with the pods that exist.
type Audit struct {
	Workloads []WorkloadAudit `json:"workloads"`
}

// WorkloadAudit sums up the pods of one Deployment, CronJob or the like, or one pod with no controller.
type WorkloadAudit struct {
	Namespace string `json:"namespace"`
	Kind      string `json:"kind"`
	Name      string `json:"name"`
	// Each pod counts in one of these four. An unchecked one was made before its policies were as they are now.
	Refused   int `json:"refused"`
	Changed   int `json:"changed"`
	Unchanged int `json:"unchanged"`
	Unchecked int `json:"unchecked"`
	// The lines of all the pods, each once.
	Refusals []string `json:"refusals,omitempty"`
	Changes  []string `json:"changes,omitempty"`
	Warnings []string `json:"warnings,omitempty"`
	// Truncated is true if a pod's record had no room for all of its lines.
	Truncated bool `json:"truncated,omitempty"`
}

type dryRunPolicy struct {
	*v1alpha1.GPUPolicy
	selector labels.Selector
}

// NewAudit sums up the pods' records by workload. gaps names what it has had to leave out.
func NewAudit(d *cluster.DryRuns) (audit Audit, gaps []string) {
	policies, gaps := dryRunPolicies(d.Policies)
	byName := map[[3]string]*WorkloadAudit{}
	for i := range d.Pods {
		pod := &d.Pods[i]
		record, checked := currentRecord(pod, policies[pod.Namespace])
		if record == nil && checked {
			continue
		}
		owner := metav1.OwnerReference{Kind: "Pod", Name: pod.Name}
		if direct := metav1.GetControllerOfNoCopy(pod); direct != nil {
			owner = cmp.Or(d.Controllers[direct.UID], *direct)
		}
		key := [3]string{pod.Namespace, owner.Kind, owner.Name}
		if byName[key] == nil {
			byName[key] = &WorkloadAudit{Namespace: pod.Namespace, Kind: owner.Kind, Name: owner.Name}
		}
		byName[key].add(record)
	}
	audit.Workloads = []WorkloadAudit{}
	for _, key := range slices.SortedFunc(maps.Keys(byName), func(a, b [3]string) int { return slices.Compare(a[:], b[:]) }) {
		audit.Workloads = append(audit.Workloads, *byName[key])
	}
	if len(policies)+len(byName) == 0 {
		gaps = append(gaps, "no valid GPUPolicy here has dryRun: true")
	}
	return audit, gaps
}

// dryRunPolicies returns those that the webhook tries, by namespace.
func dryRunPolicies(all []v1alpha1.GPUPolicy) (byNamespace map[string][]dryRunPolicy, gaps []string) {
	byNamespace = map[string][]dryRunPolicy{}
	for i := range all {
		p := &all[i]
		switch selector, err := metav1.LabelSelectorAsSelector(cmp.Or(p.Spec.Selector, &metav1.LabelSelector{})); {
		case !p.Spec.DryRun:
		case err != nil || meta.IsStatusConditionFalse(p.Status.Conditions, v1alpha1.GPUPolicyValid):
			gaps = append(gaps, fmt.Sprintf("GPUPolicy %s/%s is invalid, and is tried on no pod", p.Namespace, p.Name))
		default:
			byNamespace[p.Namespace] = append(byNamespace[p.Namespace], dryRunPolicy{p, selector})
		}
	}
	return byNamespace, gaps
}

// currentRecord returns a pod's record, if that is of the dry-run policies that cover it now. With no record,
// checked is true if they have nothing to say of the pod, and false if it is not known what they would do.
func currentRecord(pod *metav1.PartialObjectMetadata, policies []dryRunPolicy) (record *share.DryRun, checked bool) {
	generations, older := map[string]int64{}, false
	for _, p := range policies {
		if p.selector.Matches(labels.Set(pod.Labels)) {
			generations[p.Name], older = p.Generation, older || pod.CreationTimestamp.Before(&p.CreationTimestamp)
		}
	}
	record, err := share.DryRunOf(pod.Annotations)
	switch {
	case older || err != nil:
		return nil, false
	case record != nil && !maps.Equal(record.Policies, generations):
		return nil, len(generations) == 0
	}
	return record, true
}

// add counts a pod. A nil record is that of one which was not checked.
func (w *WorkloadAudit) add(record *share.DryRun) {
	switch {
	case record == nil:
		w.Unchecked++
		return
	case len(record.Refusals) > 0:
		w.Refused++
	case len(record.Changes) > 0:
		w.Changed++
	default:
		w.Unchanged++
	}
	w.Refusals, w.Changes, w.Warnings = union(w.Refusals, record.Refusals), union(w.Changes, record.Changes), union(w.Warnings, record.Warnings)
	w.Truncated = w.Truncated || record.Truncated
}

func union(lines, more []string) []string {
	for _, line := range more {
		if !slices.Contains(lines, line) {
			lines = append(lines, line)
		}
	}
	return lines
}

// Refuses reports whether a pod would be refused.
func (a Audit) Refuses() bool {
	return slices.ContainsFunc(a.Workloads, func(w WorkloadAudit) bool { return w.Refused > 0 })
}

// Print writes the audit for people.
func (a Audit) Print(out io.Writer) {
	if len(a.Workloads) == 0 {
		fmt.Fprintln(out, "No pod has a dry run on record.")
		return
	}
	rows := printers.GetNewTabWriter(out)
	fmt.Fprintln(rows, "NAMESPACE\tWORKLOAD\tREFUSED\tCHANGED\tUNCHANGED\tUNCHECKED")
	for _, w := range a.Workloads {
		fmt.Fprintf(rows, "%s\t%s\t%d\t%d\t%d\t%d\n", w.Namespace, w.title(), w.Refused, w.Changed, w.Unchanged, w.Unchecked)
	}
	_ = rows.Flush()
	for _, w := range a.Workloads {
		section(out, w.title()+" in "+w.Namespace, w.lines())
	}
	if slices.ContainsFunc(a.Workloads, func(w WorkloadAudit) bool { return w.Unchecked > 0 }) {
		fmt.Fprintln(out, "\nUnchecked pods were made before the policy was as it is now. Give their manifests and the policy to `kubectl gpuslice explain`.")
	}
}

func (w WorkloadAudit) title() string { return Printable(strings.ToLower(w.Kind) + "/" + w.Name) }

func (w WorkloadAudit) lines() (lines []string) {
	add := func(prefix string, list []string) {
		for _, line := range list {
			lines = append(lines, prefix+line)
		}
	}
	add("would be refused: ", w.Refusals)
	add("would warn: ", w.Warnings)
	add("would change: ", w.Changes)
	if w.Truncated {
		lines = append(lines, "and more, for which the pods had no room")
	}
	return lines
}
