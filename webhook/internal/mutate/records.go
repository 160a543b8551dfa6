package mutate

import (
	"cmp"
	"fmt"
	"strings"
	"unicode"

	corev1 "k8s.io/api/core/v1"
	apivalidation "k8s.io/apimachinery/pkg/api/validation"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/gpuslice/gpuslice/api/share"
)

const (
	// maxLine is in bytes. The API server may cut a longer warning.
	maxLine        = 256
	maxChangesSize = 4 << 10
	moreChanges    = "and more, for which there is no room"
)

// Change is one thing that admission did to a pod.
type Change struct {
	What, Cause string
	// Annotation is the key that the change set, if it set one.
	Annotation string
	// Optional is true if no GPU guarantee depends on the change, as with a sidecar's size.
	Optional bool
}

// String returns the change as a line of the changes annotation.
func (c Change) String() string {
	cause := " (" + truncate(c.Cause, maxLine/2) + ")"
	return oneLine(truncate(c.What, maxLine-len(cause)) + cause)
}

func (m *mutator) change(cause, format string, args ...any) {
	m.Changes = append(m.Changes, Change{What: fmt.Sprintf(format, args...), Cause: cause})
}

// setAnnotation returns the change that it has recorded.
func (m *mutator) setAnnotation(key, value, cause string) *Change {
	what := fmt.Sprintf("set annotation %s=%s", key, value)
	if old, found := m.pod.Annotations[key]; found {
		what += fmt.Sprintf(", in place of %q", old)
	}
	metav1.SetMetaDataAnnotation(&m.pod.ObjectMeta, key, value)
	m.Changes = append(m.Changes, Change{What: what, Cause: cause, Annotation: key})
	return &m.Changes[len(m.Changes)-1]
}

func isRecord(key string) bool {
	return key == share.LimitsAnnotation || key == share.AllocationAnnotation ||
		strings.HasPrefix(key, share.DevicesPrefix) || strings.HasPrefix(key, share.QualifiedDevicesPrefix) ||
		strings.HasPrefix(key, share.MemoryMiBPrefix) || strings.HasPrefix(key, share.MemoryFractionPrefix)
}

// writeRecords drops the records that the pod came with, and writes its own.
func (m *mutator) writeRecords() {
	for _, key := range m.keysWhere(isRecord) {
		if key != share.LimitsAnnotation || m.Limits == nil {
			delete(m.pod.Annotations, key)
			m.change("only gpuslice writes it", "removed annotation %s", key)
		}
	}
	m.dropResize()
	if m.Limits != nil {
		m.writeLimits()
	}
	m.writeChanges()
}

func (m *mutator) writeLimits() {
	text, err := m.Limits.Encode()
	if err != nil {
		m.refuse(m.root.Child("spec", "containers"), "", "give each container a name of its own: %v", err)
		return
	}
	if m.pod.Annotations[share.LimitsAnnotation] == text {
		return
	}
	metav1.SetMetaDataAnnotation(&m.pod.ObjectMeta, share.LimitsAnnotation, text)
	// The shares go first in the list of changes, as they matter most to a reader.
	rest := m.Changes
	m.Changes = nil
	for _, c := range m.containers {
		if c.requested.Cards > 0 {
			m.change(c.requested.cause, "container %s: gets %s", c.Name, c.requested.Share)
		}
		if c.requested.Exclusive {
			m.change(c.requested.cause, "container %s: has its cards to itself", c.Name)
		}
	}
	if p := m.policy.MaxMemoryMiB; p.IsSet() {
		m.change(p.Source, "limited each share to %d MiB", p.Value)
	}
	if p := m.policy.MaxFraction; p.IsSet() {
		m.change(p.Source, "limited each share to %s of a card", p.Value)
	}
	if p := m.policy.Models; len(p.Value) > 0 {
		m.change(p.Source, "limited the cards to the models %s", strings.Join(p.Value, ", "))
	}
	if p := m.policy.ExcludeModels; len(p.Value) > 0 {
		m.change(p.Source, "excluded the models %s", strings.Join(p.Value, ", "))
	}
	if p := m.policy.PreferModels; len(p.Value) > 0 {
		m.change(p.Source, "preferred the models %s", strings.Join(p.Value, ", "))
	}
	if p := m.policy.MemoryAction; p.IsSet() {
		m.change(p.Source, "set the answer to too much memory to %s", p.Value)
	}
	if p := m.policy.ComputeAction; p.IsSet() {
		m.change(p.Source, "set the answer to too much compute to %s", p.Value)
	}
	m.Changes = append(m.Changes, rest...)
}

// bytesLeft returns how far the pod's annotations may grow, and leave room for all that the
// extender writes. The chart's admission policy keeps an update from using that room.
func bytesLeft(pod *corev1.Pod, limits *share.Limits) int {
	left := apivalidation.TotalAnnotationSizeLimitB
	for key, value := range pod.Annotations {
		left -= len(key) + len(value)
	}
	if name := pod.Spec.SchedulerName; limits != nil || name == share.ProfilePack || name == share.ProfileSpread {
		left -= cmp.Or(limits, &share.Limits{}).ReservedAnnotationBytes()
	}
	return left
}

// CheckAnnotationSize refuses a pod whose annotations leave no room for gpuslice's records. limits is nil if it has no share.
func CheckAnnotationSize(pod *corev1.Pod, limits *share.Limits, root *field.Path) *field.Error {
	if left := bytesLeft(pod, limits); left < 0 {
		return field.Invalid(root.Child("metadata", "annotations"), fmt.Sprintf("%d bytes too many", -left),
			"with those that gpuslice adds now and when it places the pod, the annotations pass Kubernetes' limit of 256 KiB: shorten them")
	}
	return nil
}

// writeChanges appends this pass's changes to the annotation. Earlier lines are
// kept, not recomputed, because the values that they replaced are gone.
func (m *mutator) writeChanges() {
	earlier := m.pod.Annotations[share.ChangesAnnotation]
	delete(m.pod.Annotations, share.ChangesAnnotation)
	if refusal := CheckAnnotationSize(m.pod, m.Limits, m.root); refusal != nil {
		m.Refusals = append(m.Refusals, refusal)
		return
	}
	room := bytesLeft(m.pod, m.Limits)
	list := changeList{room: min(room-len(share.ChangesAnnotation), maxChangesSize), seen: map[string]bool{"": true}}
	for line := range strings.Lines(earlier) {
		list.add(oneLine(strings.TrimSuffix(line, "\n")))
	}
	for _, change := range m.Changes {
		if !list.full {
			list.add(change.String())
		}
	}
	if list.text.Len() > 0 {
		metav1.SetMetaDataAnnotation(&m.pod.ObjectMeta, share.ChangesAnnotation, list.text.String())
	}
}

// changeList joins distinct lines up to a size. Given its own lines again, it yields the same text.
type changeList struct {
	text strings.Builder
	seen map[string]bool
	room int
	full bool
}

func (l *changeList) add(line string) {
	if l.full || l.seen[line] {
		return
	}
	l.seen[line] = true
	if l.full = line == moreChanges || l.text.Len()+len(line)+len(moreChanges)+2 > l.room; l.full {
		line = moreChanges
	}
	if l.text.Len() > 0 {
		line = "\n" + line
	}
	if l.text.Len()+len(line) <= l.room {
		l.text.WriteString(line)
	}
}

func oneLine(text string) string { return Printable(truncate(text, maxLine)) }

// Printable makes text that came from a user safe to show in a terminal or a header.
func Printable(text string) string {
	return strings.Map(func(r rune) rune {
		if !unicode.IsPrint(r) || r == unicode.ReplacementChar {
			return '?'
		}
		return r
	}, text)
}

func truncate(text string, most int) string {
	if len(text) <= most {
		return text
	}
	return strings.ToValidUTF8(text[:most-3], "") + "..."
}
