package card

const (
	// saturated is the busy part from which a card counts as full. The driver does not tell whether
	// a neighbour wants more time; the only sign that it doesn't is that the card goes idle during
	// pauses. So pauses may leave the card idle down to this level, and no further.
	saturated = 0.93
	// full is the busy part at which pauses have cost the card nothing.
	full = 0.99
	// Unfairness up to tolerance is taken for noise, and from blatant on it is acted on at once.
	tolerance, blatant = 0.03, 0.15
	// confirmSamples is the number of samples in a row that must show an unfairness between the two.
	confirmSamples = 2
	// activeSamples is the number of samples for which a container counts as active after it last ran.
	activeSamples = 3
	// minPause is the shortest pause that is worth making, and maxPause lets every container make progress.
	minPause, maxPause = 0.01, 0.9
	// fairGain and idleGain turn one sample's error into a change of the pause.
	// Both leave room for samples that lag by a second.
	fairGain, idleGain = 1, 1.5
)

// load is one container's use of a card. All amounts are parts of the card's time.
type load struct {
	share, use float64
	// exempt containers are never paused.
	exempt bool
	// pace is what the last call returned for the container.
	pace pace
}

// pace is what is remembered of a container from one sample to the next.
type pace struct {
	// pause is the part of the time for which the container is to be paused.
	pause float64
	// unfairSamples counts the samples in a row in which it took a neighbour's share.
	unfairSamples int
	active        int
}

// throttle returns the next pace of each container on a card that is busy for the given part of the time.
//
// Each pause is the running sum of its errors. It grows while the container is
// over its share, an active neighbour is under its own, and the card is
// saturated. It shrinks as soon as any of the three stops being true.
func throttle(busy float64, loads []load) []pace {
	paces := make([]pace, len(loads))
	for i, l := range loads {
		paces[i].active = max(l.pace.active-1, 0)
		if l.use > 0 {
			paces[i].active = activeSamples
		}
	}
	for i, l := range loads {
		want, contested := -1.0, false
		for j, neighbour := range loads {
			if j != i && paces[j].active > 0 && neighbour.share > 0 {
				want, contested = max(want, neighbour.share-neighbour.use), true
			}
		}
		if !contested || paces[i].active == 0 {
			continue
		}
		unfair := min(l.use-l.share, want)
		if unfair > tolerance && busy > saturated {
			paces[i].unfairSamples = l.pace.unfairSamples + 1
		}
		if l.exempt || l.pace.pause == 0 && paces[i].unfairSamples < confirmSamples && unfair < blatant {
			continue
		}
		room := idleGain * (busy - saturated)
		if busy >= full {
			// The neighbours used all the time that the pause freed, so it may double.
			room += l.pace.pause
		}
		if pause := l.pace.pause + min(fairGain*unfair, room); pause >= minPause {
			paces[i].pause = min(pause, maxPause)
		}
	}
	return paces
}
