package share

import (
	"fmt"
	"strconv"
	"strings"
)

// Request is a share as somebody wrote it. An empty field was not given.
type Request struct {
	// GPU is a part of each card, as in "0.25", "25%" or "1/4", or a number of whole cards.
	GPU string
	// Memory is a quantity of at least 1Mi, in total over the cards.
	Memory string
	// Compute is a whole percent of one card, in total over the cards.
	Compute string
	// Cards is the number of distinct cards.
	Cards string
}

// RequestError says which field of a Request is unclear, and how to mend it.
type RequestError struct {
	// Key is the annotation or the resource that stands for the field.
	Key string
	// Value is what was written.
	Value string
	// Fix says what to write.
	Fix string
}

func (e *RequestError) Error() string { return fmt.Sprintf("%s is %q: %s", e.Key, e.Value, e.Fix) }

// Annotations returns the pod annotations that make the request.
func (r Request) Annotations() map[string]string {
	annotations := map[string]string{}
	for key, value := range map[string]string{
		GPUAnnotation:           r.GPU,
		string(ResourceMemory):  r.Memory,
		string(ResourceCompute): r.Compute,
		string(ResourceCards):   r.Cards,
	} {
		if value != "" {
			annotations[key] = value
		}
	}
	return annotations
}

// Share returns what the request means: the zero Share if it asks for nothing
// or for zero. Any error is a *RequestError.
func (r Request) Share() (Share, error) {
	if r.GPU == "" {
		return r.byAmounts()
	}
	s, err := r.byGPU()
	if err != nil || r.Memory == "" && r.Compute == "" {
		return s, err
	}
	r.Cards = strconv.Itoa(max(s.Cards, 1))
	other, err := r.byAmounts()
	if err != nil {
		return Share{}, err
	}
	if other != s {
		return Share{}, &RequestError{GPUAnnotation, r.GPU, fmt.Sprintf(
			"this is %s, but the memory and compute beside it are %s: keep one of the two", s, other)}
	}
	return s, nil
}

func (r Request) byGPU() (Share, error) {
	part, whole, err := parseGPU(r.GPU)
	if err != nil {
		return Share{}, &RequestError{GPUAnnotation, r.GPU, err.Error()}
	}
	cards, err := r.cards(max(whole, 1))
	switch {
	case err != nil:
		return Share{}, err
	case part.IsZero() && (r.Cards == "" || cards == 0):
		return Share{}, nil
	case part.IsZero() || cards == 0 || whole > 0 && whole != cards:
		return Share{}, &RequestError{GPUAnnotation, r.GPU, fmt.Sprintf(
			"this contradicts the count of %d cards beside it: make the two agree, or remove one", cards)}
	}
	return Share{Cards: int(cards), MemoryFraction: part, Compute: part}, nil
}

func (r Request) byAmounts() (Share, error) {
	cards, err := r.cards(1)
	if err != nil {
		return Share{}, err
	}
	s := Share{Cards: int(cards)}
	if r.Memory != "" {
		total, err := parseMemory(r.Memory)
		if err != nil {
			return Share{}, &RequestError{string(ResourceMemory), r.Memory, err.Error()}
		}
		s.MemoryMiB = divideUp(total, max(cards, 1))
	}
	if s.Compute, err = r.compute(max(cards, 1)); err != nil {
		return Share{}, err
	}
	asked := s.MemoryMiB > 0 || !s.Compute.IsZero()
	switch {
	case asked && cards == 0:
		return Share{}, &RequestError{string(ResourceCards), r.Cards, "zero cards contradicts the share beside it: remove one of the two"}
	case asked && s.MemoryMiB == 0:
		s.MemoryFraction = s.Compute
	case !asked && (cards == 0 || r.Cards == ""):
		return Share{}, nil
	case !asked && r.Compute != "":
		return Share{}, &RequestError{string(ResourceCompute), r.Compute, "zero contradicts the count of cards beside it: remove one of the two, or add memory"}
	case !asked:
		s.MemoryFraction, s.Compute = wholeCard, wholeCard
	}
	return s, nil
}

func (r Request) cards(unset int64) (int64, error) {
	if r.Cards == "" {
		return unset, nil
	}
	cards, ok := parseWhole(r.Cards)
	if !ok || cards > MaxCards {
		return 0, &RequestError{string(ResourceCards), r.Cards, fmt.Sprintf(
			`write a whole number of cards up to %d; for a part of a card, use the annotation %s: "0.25"`, MaxCards, GPUAnnotation)}
	}
	return cards, nil
}

func (r Request) compute(cards int64) (Fraction, error) {
	if r.Compute == "" {
		return Fraction{}, nil
	}
	percent, ok := parseWhole(strings.TrimSuffix(strings.TrimSpace(r.Compute), "%"))
	var fix string
	switch {
	case !ok:
		fix = "write a whole percent of one card, such as 25"
	case percent > 100*cards:
		fix = fmt.Sprintf("the most is 100 for each card: write at most %d, or raise %s", 100*cards, ResourceCards)
	case percent > 0 && percent < cards:
		fix = fmt.Sprintf("split over %d cards this is under 1%% of each: write at least %d", cards, cards)
	default:
		return NewFraction(percent, 100*cards)
	}
	return Fraction{}, &RequestError{string(ResourceCompute), r.Compute, fix}
}
