package share

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	strictjson "sigs.k8s.io/json"
)

// maxResizeBytes bounds ResizeAnnotation, whose text is repeated in a record and a condition.
const maxResizeBytes = 2048

// Size is a container's new share, as somebody wrote it. Its fields are those of a Request.
// GPU sets both memory and compute, unless they are given. What is left empty stays as first requested.
type Size struct {
	GPU     string `json:"gpu,omitempty"`
	Memory  string `json:"memory,omitempty"`
	Compute string `json:"compute,omitempty"`
}

// Sizes is the value of ResizeAnnotation, by container. One that it does not name has its original request.
type Sizes map[string]Size

// Resize is the webhook's record of the Sizes that it has accepted.
type Resize struct {
	// Subject is the ResizeSubject of the annotation that was checked.
	Subject string `json:"subject"`
	// Containers holds the new share of each container that the annotation names.
	Containers []ContainerLimits `json:"containers"`
	// Ceiling is that of the policy at the time of the resize.
	Ceiling Ceiling `json:"ceiling,omitzero"`
}

// SizesOf reads the Sizes among a pod's annotations. It returns nil if there are none.
func SizesOf(annotations map[string]string) (Sizes, error) {
	text, found := annotations[ResizeAnnotation]
	if !found {
		return nil, nil
	}
	if len(text) > maxResizeBytes {
		return nil, fmt.Errorf("write at most %d bytes", maxResizeBytes)
	}
	var sizes Sizes
	if unknown, err := strictjson.UnmarshalStrict([]byte(text), &sizes); err != nil || len(unknown) > 0 || len(sizes) == 0 {
		return nil, errors.New(`write each container's gpu, memory or compute in quotes, as in {"main":{"memory":"6Gi"}}, or use kubectl gpuslice resize`)
	}
	return sizes, nil
}

// Encode returns the value of ResizeAnnotation.
func (s Sizes) Encode() string {
	text, _ := json.Marshal(s) // Strings always marshal.
	return string(text)
}

// Shares returns the new share of each container that the Sizes name, in the order of the Limits.
func (s Sizes) Shares(limits *Limits) (shares []ContainerLimits, err error) {
	for _, name := range slices.Sorted(maps.Keys(s)) {
		if _, found := limits.Share(name); !found {
			return nil, fmt.Errorf("the pod has no container %q with a share: name one that has, such as %q", name, limits.Containers[0].Name)
		}
	}
	for _, c := range limits.Containers {
		if size, named := s[c.Name]; named {
			if c.Share, err = size.of(c.Share); err != nil {
				return nil, fmt.Errorf("container %s: %w", c.Name, err)
			}
			shares = append(shares, c)
		}
	}
	return shares, nil
}

// of returns what the size makes of a container's original share.
func (z Size) of(original Share) (s Share, err error) {
	if z == (Size{}) {
		return Share{}, errors.New("give gpu, memory or compute")
	}
	s, cards := original, int64(original.Cards)
	if z.GPU != "" {
		part, whole, err := parseGPU(z.GPU)
		if err != nil {
			return Share{}, &RequestError{"gpu", z.GPU, err.Error()}
		}
		if part.IsZero() || whole > 1 && whole != cards {
			return Share{}, &RequestError{"gpu", z.GPU, fmt.Sprintf("a resize keeps the container's %d card(s): write a part of each, up to 1", cards)}
		}
		s.MemoryMiB, s.MemoryFraction, s.Compute = 0, part, part
	}
	if z.Memory != "" {
		total, err := parseMemory(z.Memory)
		if err != nil {
			return Share{}, &RequestError{"memory", z.Memory, err.Error()}
		}
		s.MemoryMiB, s.MemoryFraction = divideUp(total, cards), Fraction{}
	}
	if z.Compute != "" {
		if s.Compute, err = (Request{Compute: z.Compute}).compute(cards); err != nil {
			return Share{}, &RequestError{"compute", z.Compute, fmt.Sprintf("write a whole percent of one card, at most %d", 100*cards)}
		}
	}
	if s.below(original) {
		return Share{}, fmt.Errorf("%s is less than its original request of %s, which the scheduler and quotas still count: for less, create the pod again", s, original)
	}
	return s, nil
}

// below reports whether the share has less of something than another, as far as that shows without a card.
func (s Share) below(other Share) bool {
	return other.Compute.Exceeds(s.Compute) || s.MemoryMiB > 0 && s.MemoryMiB < other.MemoryMiB ||
		s.MemoryMiB == 0 && other.MemoryFraction.Exceeds(s.MemoryFraction)
}

// Within reports whether the share has no more of anything than another, whatever the card.
func (s Share) Within(other Share) bool {
	return !s.Compute.Exceeds(other.Compute) && s.MemoryMiB <= other.MemoryMiB && !s.MemoryFraction.Exceeds(other.MemoryFraction)
}

// Resized returns the named container's share after the accepted resize, if there is one.
func (l Limits) Resized(container string) Share {
	if l.Resize != nil {
		if s, found := (Limits{Containers: l.Resize.Containers}).Share(container); found {
			return s
		}
	}
	s, _ := l.Share(container)
	return s
}

// ResizeSubject names the resize that a pod's annotations ask for, as in "main to memory 6Gi".
// The message of ConditionResized begins with the subject that it answers, and a colon.
func ResizeSubject(annotations map[string]string) string {
	sizes, err := SizesOf(annotations)
	if err != nil {
		return "annotation " + ResizeAnnotation
	}
	var parts []string
	for _, name := range slices.Sorted(maps.Keys(sizes)) {
		var amounts []string
		for _, field := range [][2]string{{"gpu", sizes[name].GPU}, {"memory", sizes[name].Memory}, {"compute", sizes[name].Compute}} {
			if field[1] != "" {
				amounts = append(amounts, field[0]+" "+strings.TrimSpace(field[1]))
			}
		}
		parts = append(parts, name+" to "+strings.Join(amounts, " and "))
	}
	return cmp.Or(strings.ReplaceAll(strings.Join(parts, ", "), ":", ""), "back to the original request")
}
