package enforce

const (
	// saturated is the busy part from which a card counts as full. Nothing tells
	// whether a neighbour under its share wants more, except that the card goes
	// idle when it is offered more; so pauses may cost the rest, and no more.
	saturated = 0.93
	// full is the busy part at which pauses have cost the card nothing.
	full = 0.99
	// Unfairness up to tolerance passes for noise, and from blatant on it cannot be.
	tolerance, blatant = 0.03, 0.15
	// patience is the number of samples in a row that must show what lies in between.
	patience = 2
	// memory is the number of samples for which a container counts as active after it last ran.
	memory = 3
	// minPause is the shortest pause that is worth making, and maxPause lets every container make progress.
	minPause, maxPause = 0.01, 0.9
	// fairGain and idleGain turn one sample's error into a change of the pause.
	// Both leave room for samples that lag by a second.
	fairGain, idleGain = 1, 1.5
)

// Load is one container's use of a card. All amounts are parts of the card's time.
type Load struct {
	Share, Use float64
	// Exempt containers are never paused.
	Exempt bool
	// Pace is what the last call returned for the container.
	Pace Pace
}

// Pace is what is remembered of a container from one sample to the next.
type Pace struct {
	// Pause is the part of the time for which the container is to be paused.
	Pause float64
	// Crowding counts the samples in a row in which it took a neighbour's share.
	Crowding int

	active int
}

// Throttle returns the next pace of each container on a card that is busy for the given part of the time.
//
// Each pause is the running sum of its errors. It grows while the container is
// over its share, an active neighbour is under its own, and the card is
// saturated. It shrinks as soon as any of the three stops being true.
func Throttle(busy float64, loads []Load) []Pace {
	paces := make([]Pace, len(loads))
	for i, load := range loads {
		paces[i].active = max(load.Pace.active-1, 0)
		if load.Use > 0 {
			paces[i].active = memory
		}
	}
	for i, load := range loads {
		want, contested := -1.0, false
		for j, neighbour := range loads {
			if j != i && paces[j].active > 0 && neighbour.Share > 0 {
				want, contested = max(want, neighbour.Share-neighbour.Use), true
			}
		}
		if !contested || paces[i].active == 0 {
			continue
		}
		unfair := min(load.Use-load.Share, want)
		if unfair > tolerance && busy > saturated {
			paces[i].Crowding = load.Pace.Crowding + 1
		}
		if load.Exempt || load.Pace.Pause == 0 && paces[i].Crowding < patience && unfair < blatant {
			continue
		}
		room := idleGain * (busy - saturated)
		if busy >= full {
			// The neighbours took up all that they were left, so twice as much is worth a try.
			room += load.Pace.Pause
		}
		if pause := load.Pace.Pause + min(fairGain*unfair, room); pause >= minPause {
			paces[i].Pause = min(pause, maxPause)
		}
	}
	return paces
}
