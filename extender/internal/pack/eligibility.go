package pack

import "github.com/gpuslice/gpuslice/api/share"

// maxModelAnswers bounds the cache of matched models, since users write the lists of models.
const maxModelAnswers = 4096

// eligibility says which cards a demand can use at all. It remembers which models
// each demand accepts, since matching a name allocates.
type eligibility struct {
	answers map[modelKey]bool
	// A node's cards are nearly always of one model, so the last answer is the next.
	last       modelKey
	lastAnswer bool
}

type modelKey struct {
	models uint64
	model  string
}

// obstacle returns what would keep a share off a card even if all other shares
// left it, with the amounts needed and available.
func (s *eligibility) obstacle(d *Demand, card *Card, use share.Use) (cause Cause, need, have int64) {
	ceiling := &d.limits.Ceiling
	switch {
	case !s.accepts(d, card.Model):
		return WrongModel, 0, 0
	case card.Withheld != "":
		return Withheld, 0, 0
	case ceiling.MemoryMiB > 0 && use.MemoryMiB > ceiling.MemoryMiB:
		return OverCeiling, use.MemoryMiB, ceiling.MemoryMiB
	case use.MemoryMiB > card.UsableMiB || use.MemoryMiB == 0:
		return CardTooSmall, max(use.MemoryMiB, card.UsableMiB+1), card.UsableMiB
	case !ceiling.MemoryFraction.IsZero() && use.MemoryMiB > ceiling.MemoryFraction.Of(card.UsableMiB):
		return OverCeiling, use.MemoryMiB, ceiling.MemoryFraction.Of(card.UsableMiB)
	case card.WholeOnly && use.MemoryMiB < card.UsableMiB:
		return WholeOnly, 0, 0
	case use.MemoryMiB > card.UsableMiB-card.ForeignMiB:
		return ForeignMemory, use.MemoryMiB, max(card.UsableMiB-card.ForeignMiB, 0)
	}
	return Fits, 0, 0
}

func (s *eligibility) accepts(d *Demand, model string) bool {
	key := modelKey{models: d.models, model: model}
	switch {
	case d.models == 0:
		return true
	case key == s.last:
		return s.lastAnswer
	}
	accepted, known := s.answers[key]
	if !known {
		if s.answers == nil || len(s.answers) >= maxModelAnswers {
			s.answers = map[modelKey]bool{}
		}
		accepted = d.limits.AcceptsModel(model)
		s.answers[key] = accepted
	}
	s.last, s.lastAnswer = key, accepted
	return accepted
}
