package report

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/cmd/kubectl-gpuslice/internal/cluster"
	"github.com/gpuslice/gpuslice/extender/capacity"
)

// Why is all that gpuslice knows about one pod.
type Why struct {
	Namespace string `json:"namespace"`
	Pod       string `json:"pod"`
	// Summary is the pod's state in a sentence.
	Summary string        `json:"summary"`
	Limits  *share.Limits `json:"limits,omitempty"`
	// Room compares each share of a pod that waits with the roomiest cards.
	Room   []Room     `json:"room,omitempty"`
	Shares []ShareRow `json:"shares,omitempty"`
	// Quotas holds the limits of a share pod's namespace.
	Quotas []QuotaRow `json:"quotas,omitempty"`
	Resize *Resize    `json:"resize,omitempty"`
	// Warnings holds kills, weaker levels, and containers that cannot start.
	Warnings []string `json:"warnings,omitempty"`
	// Autoscaling says whether a node is asked for on behalf of a pod that waits.
	Autoscaling []string `json:"autoscaling,omitempty"`
	// Changes is what admission changed.
	Changes []string `json:"changes,omitempty"`
}

// Explain reports on a pod, given the Events about it.
func Explain(s *cluster.Snapshot, pod *corev1.Pod, events []corev1.Event) Why {
	why := Why{Namespace: pod.Namespace, Pod: pod.Name, Summary: summary(pod), Shares: Shares(s, []corev1.Pod{*pod}), Warnings: warnings(pod, events)}
	Suggest(why.Shares, s.Now.Add(-SuggestAfter))
	for change := range strings.Lines(pod.Annotations[share.ChangesAnnotation]) {
		why.Changes = append(why.Changes, strings.TrimSpace(change))
	}
	why.Warnings = append(why.Warnings, nodeWarnings(s, pod, why.Shares)...)
	if c := cluster.Condition(pod, share.ConditionScaleUp); c != nil {
		why.Autoscaling = []string{c.Reason + ": " + c.Message}
	}
	why.Resize = ResizeOf(pod)
	limits, err := share.LimitsOf(pod.Annotations)
	switch {
	case err != nil:
		why.Warnings = append(why.Warnings, err.Error())
	case limits != nil:
		why.Limits, why.Quotas = limits, Quotas(s)
		if pod.Spec.NodeName == "" && s.AllPods {
			nodes := capacity.Cards(s.GPUNodes, s.Pods)
			for _, container := range limits.Containers {
				why.Room = append(why.Room, room(nodes, limits, container))
			}
		}
	case share.Requested(pod) && !share.IsStandIn(pod):
		why.Warnings = append(why.Warnings, "It asks for a share but missed the webhook, so it gets no card. "+
			"Check that its namespace is not excluded and that `kubectl gpuslice doctor` passes, then create it again.")
	}
	return why
}

func summary(pod *corev1.Pod) string {
	scheduled := cluster.Condition(pod, corev1.PodScheduled)
	switch {
	case pod.Spec.NodeName != "" && pod.Status.Message != "":
		return fmt.Sprintf("%s on node %s: %s", pod.Status.Phase, pod.Spec.NodeName, pod.Status.Message)
	case pod.Spec.NodeName != "":
		return fmt.Sprintf("%s on node %s", pod.Status.Phase, pod.Spec.NodeName)
	case scheduled == nil:
		return fmt.Sprintf("Pending: the scheduler %q has not looked at it. If that lasts, run `kubectl gpuslice doctor`.", pod.Spec.SchedulerName)
	default:
		return "Pending: " + scheduled.Message
	}
}

// toldElsewhere are the conditions that have a place of their own in Why.
var toldElsewhere = []corev1.PodConditionType{share.ConditionUsage, share.ConditionIdle, share.ConditionScaleUp, share.ConditionResized}

func warnings(pod *corev1.Pod, events []corev1.Event) []string {
	var found []string
	add := func(prefix, message string) {
		if !slices.ContainsFunc(found, func(known string) bool { return strings.HasSuffix(known, message) }) {
			found = append(found, prefix+": "+message)
		}
	}
	if _, err := share.UsageOf(pod.Status.Conditions); err != nil {
		add("Its use cannot be read", err.Error())
	}
	for _, c := range pod.Status.Conditions {
		if slices.Contains(toldElsewhere, c.Type) {
			continue
		}
		if kind, ours := strings.CutPrefix(string(c.Type), v1alpha1.GroupVersion.Group+"/"); ours && c.Status == corev1.ConditionTrue {
			add(kind+" at "+c.LastTransitionTime.UTC().Format(time.RFC3339), c.Message)
		}
	}
	for _, status := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		if waiting := status.State.Waiting; waiting != nil && waiting.Message != "" {
			add("Container "+status.Name+" waits", waiting.Message)
		}
	}
	for _, event := range events {
		source := cmp.Or(event.ReportingController, event.Source.Component)
		if event.Type == corev1.EventTypeWarning && strings.Contains(source, "gpuslice") && event.Reason != "FailedScheduling" {
			add(event.Reason, event.Message)
		}
	}
	return found
}

// nodeWarnings says what a bound pod's own conditions may not show yet, or cannot because its agent is away.
func nodeWarnings(s *cluster.Snapshot, pod *corev1.Pod, shares []ShareRow) (found []string) {
	if len(shares) == 0 || cluster.Ended(pod) {
		return nil
	}
	if reason := s.Unwatched()(pod.Spec.NodeName); reason != "" {
		found = append(found, "Nobody watches its share: "+reason+". Run `kubectl gpuslice doctor`.")
	}
	if cluster.HasCondition(pod, share.ConditionCardLost) && metav1.GetControllerOf(pod) == nil {
		found = append(found, "It has no controller to replace it: delete it and create it again, and it gets another card.")
	}
	return found
}

// Print writes the report for people.
func (w Why) Print(out io.Writer) {
	fmt.Fprintln(out, Printable(fmt.Sprintf("%s/%s is %s", w.Namespace, w.Pod, w.Summary)))
	section(out, "Warnings", w.Warnings)
	section(out, "Asks for", w.asks())
	section(out, "Resize", w.Resize.lines())
	var room, cards []string
	for _, r := range w.Room {
		room = append(room, r.lines()...)
	}
	section(out, "Quotas", quotaLines(w.Quotas))
	section(out, "Room", room)
	section(out, "Autoscaling", w.Autoscaling)
	for _, s := range w.Shares {
		cards = append(cards, s.lines()...)
	}
	section(out, "Cards", cards)
	section(out, "Admission changed", w.Changes)
}

func (w Why) asks() []string {
	if w.Limits == nil {
		return []string{"no share that gpuslice has recorded"}
	}
	var lines []string
	for _, c := range w.Limits.Containers {
		lines = append(lines, c.Name+": "+c.String())
	}
	if len(w.Limits.Models) > 0 {
		lines = append(lines, "models: "+strings.Join(w.Limits.Models, ", "))
	}
	if allowed := w.Limits.Ceiling.Models; len(allowed) > 0 {
		lines = append(lines, "models that policy allows: "+strings.Join(allowed, ", "))
	}
	if excluded := slices.Concat(w.Limits.ExcludeModels, w.Limits.Ceiling.ExcludeModels); len(excluded) > 0 {
		lines = append(lines, "models that it or policy excludes: "+strings.Join(excluded, ", "))
	}
	if len(w.Limits.PreferModels) > 0 {
		lines = append(lines, "preferred models: "+strings.Join(w.Limits.PreferModels, ", "))
	}
	if w.Limits.SameCard {
		lines = append(lines, "all containers on the same card")
	}
	if rule := w.Limits.CardAntiAffinity; rule != "" {
		lines = append(lines, "card anti-affinity: "+string(rule))
	}
	enforcement := w.Limits.Enforcement
	return append(lines, fmt.Sprintf("past its memory: %s; past its compute: %s",
		cmp.Or(enforcement.Memory, v1alpha1.MemoryKill), cmp.Or(enforcement.Compute, v1alpha1.ComputeThrottle)))
}

func (s ShareRow) lines() []string {
	lines := []string{fmt.Sprintf("%s: %s of %s", s.Container, amount(s.Booked), s.UUID)}
	if c := s.Card; c != nil {
		lines = append(lines, fmt.Sprintf("  card %d, %s, %s; levels: memory %s, compute %s", c.Index, c.Model, c.State, c.Levels.Memory, c.Levels.Compute))
		if c.Message != "" {
			lines = append(lines, "  "+c.Message)
		}
	}
	return append(lines, s.usageLines()...)
}

func amount(u share.Use) string {
	return fmt.Sprintf("%d MiB and %s compute", u.MemoryMiB, percent(u.ComputeMilli))
}

func section(out io.Writer, title string, lines []string) {
	if len(lines) > 0 {
		fmt.Fprintf(out, "\n%s:\n", title)
	}
	for _, line := range lines {
		fmt.Fprintln(out, " ", Printable(line))
	}
}
