package mutate

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuslice/gpuslice/api/share"
)

// maxTerms bounds the work on required affinity, where policy's terms multiply the pod's.
const maxTerms = 1024

var (
	gpuToleration = corev1.Toleration{Key: string(share.ResourceNVIDIA), Operator: corev1.TolerationOpExists, Effect: corev1.TaintEffectNoSchedule}

	enabledNodes = corev1.NodeSelectorTerm{MatchExpressions: []corev1.NodeSelectorRequirement{
		{Key: share.EnabledLabel, Operator: corev1.NodeSelectorOpIn, Values: []string{"true"}},
	}}
)

// place steers a GPU pod to GPU nodes, and a share pod to our scheduler.
func (e *editor) place() {
	if !e.GPU {
		return
	}
	e.tolerate(gpuToleration, "GPU pod")
	for _, toleration := range e.policy.Tolerations.Value {
		e.tolerate(toleration, e.policy.Tolerations.Source)
	}
	if affinity := e.policy.NodeAffinity; affinity.Value != nil {
		if required := affinity.Value.RequiredDuringSchedulingIgnoredDuringExecution; required != nil {
			e.require(affinity.Source, required.NodeSelectorTerms...)
		}
		for _, term := range affinity.Value.PreferredDuringSchedulingIgnoredDuringExecution {
			e.prefer(affinity.Source, term)
		}
	}
	if e.Limits == nil {
		return
	}
	e.require("share pod", enabledNodes)
	e.setScheduler()
	if node := e.pod.Spec.NodeName; node != "" {
		e.refuse(e.root.Child("spec", "nodeName"), node,
			"a pod that skips the scheduler gets no card: remove nodeName, and write nodeSelector: {%s: %s}", corev1.LabelHostname, oneLine(node))
	}
}

func (e *editor) setScheduler() {
	have := e.pod.Spec.SchedulerName
	if have == share.ProfilePack || have == share.ProfileSpread {
		return
	}
	want, cause := share.ProfilePack, "share pod"
	replaced := have == "" || have == corev1.DefaultSchedulerName
	if !replaced && e.policy.Replaces(have) {
		replaced, cause = true, "replaceSchedulers of "+e.policy.ReplaceSchedulers.Source
	}
	if e.policy.Profile.IsSet() {
		want, cause = e.policy.Profile.Value, e.policy.Profile.Source
	}
	for _, d := range e.dialects {
		replaced = replaced || have == d.scheduler
		if slices.ContainsFunc(d.spread, func(key string) bool { return e.pod.Annotations[key] == "spread" }) {
			want, cause = share.ProfileSpread, d.cause(e)
		}
	}
	if !replaced {
		e.refuse(e.root.Child("spec", "schedulerName"), have,
			"this scheduler would start the pod with no card: write %s, or list it in a GPUPolicy's placement.replaceSchedulers", want)
		return
	}
	e.pod.Spec.SchedulerName = want
	if have == "" || have == corev1.DefaultSchedulerName {
		e.change(cause, "set schedulerName to %s", want)
	} else {
		e.change(cause, "set schedulerName to %s, in place of %s", want, have)
	}
}

func (e *editor) tolerate(want corev1.Toleration, cause string) {
	if slices.ContainsFunc(e.pod.Spec.Tolerations, func(have corev1.Toleration) bool { return covers(have, want) }) {
		return
	}
	e.pod.Spec.Tolerations = append(e.pod.Spec.Tolerations, *want.DeepCopy())
	taint := corev1.Taint{Key: cmp.Or(want.Key, "*"), Value: want.Value, Effect: want.Effect}
	e.change(cause, "added a toleration of %s", strings.TrimSuffix(taint.ToString(), ":"))
}

// covers reports whether a tolerates every taint that b does, for however long.
func covers(a, b corev1.Toleration) bool {
	if a.Effect != "" && a.Effect != b.Effect {
		return false
	}
	if a.Operator == corev1.TolerationOpExists {
		return a.Key == "" || a.Key == b.Key
	}
	return a.Key == b.Key && a.Value == b.Value && cmp.Or(a.Operator, corev1.TolerationOpEqual) == cmp.Or(b.Operator, corev1.TolerationOpEqual)
}

func (e *editor) nodeAffinity() *corev1.NodeAffinity {
	if e.pod.Spec.Affinity == nil {
		e.pod.Spec.Affinity = &corev1.Affinity{}
	}
	if e.pod.Spec.Affinity.NodeAffinity == nil {
		e.pod.Spec.Affinity.NodeAffinity = &corev1.NodeAffinity{}
	}
	return e.pod.Spec.Affinity.NodeAffinity
}

// require ANDs the pod's required affinity with "any of these". Terms are ORed,
// so each of the pod's takes the first in place, and is copied to the end for
// each of the rest. Patch relies on terms and their expressions only growing.
func (e *editor) require(cause string, anyOf ...corev1.NodeSelectorTerm) {
	affinity := e.nodeAffinity()
	if affinity.RequiredDuringSchedulingIgnoredDuringExecution == nil {
		affinity.RequiredDuringSchedulingIgnoredDuringExecution = &corev1.NodeSelector{}
	}
	required := affinity.RequiredDuringSchedulingIgnoredDuringExecution
	if len(required.NodeSelectorTerms) > maxTerms {
		e.refuseTerms(len(required.NodeSelectorTerms))
		return
	}
	changed := false
	for i, term := range required.NodeSelectorTerms {
		// An empty term matches no node, and would match some if it were added to.
		if size(term) == 0 || slices.ContainsFunc(anyOf, func(other corev1.NodeSelectorTerm) bool { return size(both(term, other)) == size(term) }) {
			continue
		}
		changed = true
		required.NodeSelectorTerms[i] = both(term, anyOf[0])
		for _, other := range anyOf[1:] {
			required.NodeSelectorTerms = append(required.NodeSelectorTerms, both(term, other))
		}
	}
	if len(required.NodeSelectorTerms) == 0 {
		changed = true
		required.NodeSelectorTerms = (&corev1.NodeSelector{NodeSelectorTerms: anyOf}).DeepCopy().NodeSelectorTerms
	}
	if len(required.NodeSelectorTerms) > maxTerms {
		e.refuseTerms(len(required.NodeSelectorTerms))
	} else if changed {
		e.change(cause, "required nodes with %s", describeTerms(anyOf...))
	}
}

func (e *editor) refuseTerms(n int) {
	e.refuse(e.root.Child("spec", "affinity", "nodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution", "nodeSelectorTerms"), fmt.Sprintf("%d terms", n),
		"with policy's, a GPU pod can have at most %d terms: list the values in fewer terms", maxTerms)
}

func (e *editor) prefer(cause string, want corev1.PreferredSchedulingTerm) {
	preferred := &e.nodeAffinity().PreferredDuringSchedulingIgnoredDuringExecution
	if !slices.ContainsFunc(*preferred, func(have corev1.PreferredSchedulingTerm) bool {
		return size(have.Preference) == size(both(have.Preference, want.Preference)) && size(have.Preference) <= size(want.Preference)
	}) {
		*preferred = append(*preferred, *want.DeepCopy())
		e.change(cause, "preferred nodes with %s", describeTerms(want.Preference))
	}
}

func size(term corev1.NodeSelectorTerm) int {
	return len(term.MatchExpressions) + len(term.MatchFields)
}

// both returns a with what it lacks of b.
func both(a, b corev1.NodeSelectorTerm) corev1.NodeSelectorTerm {
	union := func(have, more []corev1.NodeSelectorRequirement) []corev1.NodeSelectorRequirement {
		have = slices.Clip(have)
		for _, want := range more {
			if !slices.ContainsFunc(have, func(r corev1.NodeSelectorRequirement) bool {
				return r.Key == want.Key && r.Operator == want.Operator && slices.Equal(r.Values, want.Values)
			}) {
				have = append(have, *want.DeepCopy())
			}
		}
		return have
	}
	return corev1.NodeSelectorTerm{MatchExpressions: union(a.MatchExpressions, b.MatchExpressions), MatchFields: union(a.MatchFields, b.MatchFields)}
}

func describeTerms(terms ...corev1.NodeSelectorTerm) string {
	var alternatives []string
	for _, term := range terms {
		var parts []string
		for _, r := range slices.Concat(term.MatchExpressions, term.MatchFields) {
			if r.Operator == corev1.NodeSelectorOpIn && len(r.Values) == 1 {
				parts = append(parts, r.Key+"="+r.Values[0])
			} else {
				parts = append(parts, strings.TrimSpace(r.Key+" "+string(r.Operator)+" "+strings.Join(r.Values, ",")))
			}
		}
		alternatives = append(alternatives, strings.Join(parts, " and "))
	}
	return strings.Join(alternatives, ", or ")
}
