package mutate

import (
	"fmt"
	"strings"
	"unicode"

	apivalidation "k8s.io/apimachinery/pkg/api/validation"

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
	// Minor is true if no GPU guarantee depends on the change, as with a sidecar's size.
	Minor bool
}

// String returns the change as a line of the changes annotation.
func (c Change) String() string {
	cause := " (" + cut(c.Cause, maxLine/2) + ")"
	return oneLine(cut(c.What, maxLine-len(cause)) + cause)
}

func (e *editor) change(cause, format string, args ...any) {
	e.Changes = append(e.Changes, Change{What: fmt.Sprintf(format, args...), Cause: cause})
}

func (e *editor) setAnnotation(key, value, cause string) {
	old, found := e.pod.Annotations[key]
	e.annotate(key, value)
	if found {
		e.change(cause, "set annotation %s=%s, in place of %q", key, value, old)
	} else {
		e.change(cause, "set annotation %s=%s", key, value)
	}
}

func isRecord(key string) bool {
	return key == share.LimitsAnnotation || key == share.AllocationAnnotation || strings.HasPrefix(key, share.DevicesPrefix) ||
		strings.HasPrefix(key, share.MemoryMiBPrefix) || strings.HasPrefix(key, share.MemoryFractionPrefix)
}

// writeRecords drops the records that the pod came with, and writes its own.
func (e *editor) writeRecords() {
	for _, key := range e.keysWhere(isRecord) {
		if key != share.LimitsAnnotation || e.Limits == nil {
			delete(e.pod.Annotations, key)
			e.change("only gpuslice writes it", "removed annotation %s", key)
		}
	}
	if e.Limits != nil {
		e.writeLimits()
	}
	e.writeChanges()
}

func (e *editor) writeLimits() {
	text, err := e.Limits.Encode()
	if err != nil {
		e.refuse(e.root.Child("spec", "containers"), "", "give each container a name of its own: %v", err)
		return
	}
	if !e.annotate(share.LimitsAnnotation, text) {
		return
	}
	// The shares lead the list, as they are what a reader came for.
	rest := e.Changes
	e.Changes = nil
	for _, c := range e.containers {
		if c.ask.Cards > 0 {
			e.change(c.ask.cause, "container %s: gets %s", c.Name, c.ask.Share)
		}
	}
	if p := e.policy.MaxMemoryMiB; p.IsSet() {
		e.change(p.Source, "limited each share to %d MiB", p.Value)
	}
	if p := e.policy.MaxPart; p.IsSet() {
		e.change(p.Source, "limited each share to %s of a card", p.Value)
	}
	if p := e.policy.Models; len(p.Value) > 0 {
		e.change(p.Source, "limited the cards to the models %s", strings.Join(p.Value, ", "))
	}
	if p := e.policy.MemoryAction; p.IsSet() {
		e.change(p.Source, "set the answer to too much memory to %s", p.Value)
	}
	if p := e.policy.ComputeAction; p.IsSet() {
		e.change(p.Source, "set the answer to too much compute to %s", p.Value)
	}
	e.Changes = append(e.Changes, rest...)
}

// writeChanges adds this pass's changes to those of earlier passes. It cannot
// recompute those, as what they replaced is gone.
func (e *editor) writeChanges() {
	earlier, found := e.pod.Annotations[share.ChangesAnnotation]
	if !found && len(e.Changes) == 0 {
		return
	}
	delete(e.pod.Annotations, share.ChangesAnnotation)
	room := apivalidation.TotalAnnotationSizeLimitB
	for key, value := range e.pod.Annotations {
		room -= len(key) + len(value)
	}
	if room < 0 {
		e.refuse(e.root.Child("metadata", "annotations"), fmt.Sprintf("%d bytes too many", -room),
			"with those that gpuslice adds, the annotations pass Kubernetes' limit of 256 KiB: shorten them")
		return
	}
	list := changeList{room: min(room-len(share.ChangesAnnotation), maxChangesSize), seen: map[string]bool{"": true}}
	for line := range strings.Lines(earlier) {
		list.add(oneLine(strings.TrimSuffix(line, "\n")))
	}
	for _, change := range e.Changes {
		if !list.full {
			list.add(change.String())
		}
	}
	if list.text.Len() > 0 {
		e.annotate(share.ChangesAnnotation, list.text.String())
	}
}

// changeList holds distinct lines within a size. Read back, it gives itself.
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

func oneLine(text string) string { return Printable(cut(text, maxLine)) }

// Printable makes text that came from a user safe to show in a terminal or a header.
func Printable(text string) string {
	return strings.Map(func(r rune) rune {
		if !unicode.IsPrint(r) || r == unicode.ReplacementChar {
			return '?'
		}
		return r
	}, text)
}

func cut(text string, most int) string {
	if len(text) <= most {
		return text
	}
	return strings.ToValidUTF8(text[:most-3], "") + "..."
}
