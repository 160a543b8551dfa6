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
func (m *mutator) place() {
	if !m.GPU {
		return
	}
	m.tolerate(gpuToleration, "GPU pod")
	for _, toleration := range m.policy.Tolerations.Value {
		m.tolerate(toleration, m.policy.Tolerations.Source)
	}
	if affinity := m.policy.NodeAffinity; affinity.Value != nil {
		if required := affinity.Value.RequiredDuringSchedulingIgnoredDuringExecution; required != nil {
			m.require(affinity.Source, required.NodeSelectorTerms...)
		}
		for _, term := range affinity.Value.PreferredDuringSchedulingIgnoredDuringExecution {
			m.prefer(affinity.Source, term)
		}
	}
	if m.Limits == nil {
		return
	}
	m.require("share pod", enabledNodes)
	m.setScheduler()
	if node := m.pod.Spec.NodeName; node != "" {
		m.refuse(m.root.Child("spec", "nodeName"), node,
			"a pod that skips the scheduler gets no card: remove nodeName, and write nodeSelector: {%s: %s}", corev1.LabelHostname, oneLine(node))
	}
}

func (m *mutator) setScheduler() {
	have := m.pod.Spec.SchedulerName
	if have == share.ProfilePack || have == share.ProfileSpread {
		return
	}
	want, cause := share.ProfilePack, "share pod"
	isDefault := have == "" || have == corev1.DefaultSchedulerName
	replaced := isDefault
	if !replaced && m.policy.Replaces(have) {
		replaced, cause = true, "replaceSchedulers of "+m.policy.ReplaceSchedulers.Source
	}
	if m.policy.Profile.IsSet() {
		want, cause = m.policy.Profile.Value, m.policy.Profile.Source
	}
	for _, d := range m.dialects {
		replaced = replaced || have == d.scheduler
		if d.spreads(m.pod) {
			want, cause = share.ProfileSpread, d.cause(m)
		}
	}
	if !replaced {
		m.refuse(m.root.Child("spec", "schedulerName"), have,
			"this scheduler would start the pod with no card: write %s, or list it in a GPUPolicy's placement.replaceSchedulers", want)
		return
	}
	m.pod.Spec.SchedulerName, m.replacedScheduler = want, !isDefault
	if isDefault {
		m.change(cause, "set schedulerName to %s", want)
	} else {
		m.change(cause, "set schedulerName to %s, in place of %s", want, have)
	}
}

func (m *mutator) tolerate(want corev1.Toleration, cause string) {
	if slices.ContainsFunc(m.pod.Spec.Tolerations, func(have corev1.Toleration) bool { return covers(have, want) }) {
		return
	}
	m.pod.Spec.Tolerations = append(m.pod.Spec.Tolerations, *want.DeepCopy())
	taint := corev1.Taint{Key: cmp.Or(want.Key, "*"), Value: want.Value, Effect: want.Effect}
	m.change(cause, "added a toleration of %s", strings.TrimSuffix(taint.ToString(), ":"))
}

// covers reports whether a tolerates every taint that b does. It ignores tolerationSeconds.
func covers(a, b corev1.Toleration) bool {
	if a.Effect != "" && a.Effect != b.Effect {
		return false
	}
	if a.Operator == corev1.TolerationOpExists {
		return a.Key == "" || a.Key == b.Key
	}
	return a.Key == b.Key && a.Value == b.Value && cmp.Or(a.Operator, corev1.TolerationOpEqual) == cmp.Or(b.Operator, corev1.TolerationOpEqual)
}

func (m *mutator) nodeAffinity() *corev1.NodeAffinity {
	m.pod.Spec.Affinity = cmp.Or(m.pod.Spec.Affinity, &corev1.Affinity{})
	m.pod.Spec.Affinity.NodeAffinity = cmp.Or(m.pod.Spec.Affinity.NodeAffinity, &corev1.NodeAffinity{})
	return m.pod.Spec.Affinity.NodeAffinity
}

// require ANDs the pod's required affinity with anyOf. Both are lists of ORed
// terms, so the result is their cross product. Each of the pod's terms is merged
// with anyOf[0] in place, and its merges with the rest are appended. Patch relies
// on that: terms and their expressions only grow at the end.
func (m *mutator) require(cause string, anyOf ...corev1.NodeSelectorTerm) {
	affinity := m.nodeAffinity()
	required := cmp.Or(affinity.RequiredDuringSchedulingIgnoredDuringExecution, &corev1.NodeSelector{})
	affinity.RequiredDuringSchedulingIgnoredDuringExecution = required
	if len(required.NodeSelectorTerms) > maxTerms {
		m.refuseTerms(len(required.NodeSelectorTerms))
		return
	}
	changed := false
	for i, term := range required.NodeSelectorTerms {
		// An empty term matches no node, and would match some if it were added to.
		if countRequirements(term) == 0 || slices.ContainsFunc(anyOf, func(other corev1.NodeSelectorTerm) bool { return implies(term, other) }) {
			continue
		}
		changed = true
		required.NodeSelectorTerms[i] = mergeTerms(term, anyOf[0])
		for _, other := range anyOf[1:] {
			required.NodeSelectorTerms = append(required.NodeSelectorTerms, mergeTerms(term, other))
		}
	}
	if len(required.NodeSelectorTerms) == 0 {
		changed = true
		required.NodeSelectorTerms = (&corev1.NodeSelector{NodeSelectorTerms: anyOf}).DeepCopy().NodeSelectorTerms
	}
	if len(required.NodeSelectorTerms) > maxTerms {
		m.refuseTerms(len(required.NodeSelectorTerms))
	} else if changed {
		m.change(cause, "required nodes with %s", describeTerms(anyOf...))
	}
}

func (m *mutator) refuseTerms(n int) {
	m.refuse(m.root.Child("spec", "affinity", "nodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution", "nodeSelectorTerms"), fmt.Sprintf("%d terms", n),
		"with policy's, a GPU pod can have at most %d terms: list the values in fewer terms", maxTerms)
}

func (m *mutator) prefer(cause string, want corev1.PreferredSchedulingTerm) {
	preferred := &m.nodeAffinity().PreferredDuringSchedulingIgnoredDuringExecution
	if !slices.ContainsFunc(*preferred, func(have corev1.PreferredSchedulingTerm) bool {
		return implies(have.Preference, want.Preference) && countRequirements(have.Preference) <= countRequirements(want.Preference)
	}) {
		*preferred = append(*preferred, *want.DeepCopy())
		m.change(cause, "preferred nodes with %s", describeTerms(want.Preference))
	}
}

func countRequirements(term corev1.NodeSelectorTerm) int {
	return len(term.MatchExpressions) + len(term.MatchFields)
}

// implies reports whether a has every requirement of b.
func implies(a, b corev1.NodeSelectorTerm) bool {
	return countRequirements(mergeTerms(a, b)) == countRequirements(a)
}

// mergeTerms returns a with the requirements of b that it lacks.
func mergeTerms(a, b corev1.NodeSelectorTerm) corev1.NodeSelectorTerm {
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
