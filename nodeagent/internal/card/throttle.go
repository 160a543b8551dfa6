package card

import (
	"slices"
	"time"
)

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
	// minPause is the shortest pulse that is worth making, and maxPause lets every container make progress.
	minPause, maxPause = 0.01, 0.9
	// fairGain and idleGain turn one sample's error into a change of the pause.
	// Both leave room for samples that lag by a second.
	fairGain, idleGain = 1, 1.5
)

// load is one container's use of a card. Its share and use are parts of the card's time.
type load struct {
	share, use float64
	// longest is the longest pause that it may be given. Zero exempts it.
	longest time.Duration
	// pace is what the last call returned for the container.
	pace pace
}

// pace is what is remembered of a container from one sample to the next.
type pace struct {
	// pause is the part of each period for which the container is to be paused.
	pause float64
	// unfairSamples counts the samples in a row in which it took a neighbour's share.
	unfairSamples int
	active        int
	backlog
}

// throttle returns the next pace of each container on a card that was busy for the given part of the elapsed time.
//
// Each pause is the running sum of its errors. It grows while the container is
// over its share, an active neighbour is under its own, and the card is
// saturated. It shrinks as soon as any of the three stops being true.
// Where the longest pulse is not enough, a backlog takes over.
func throttle(busy float64, elapsed time.Duration, loads []load) []pace {
	paces := markActive(loads)
	level, anyLong := fairLevel(loads, paces), slices.ContainsFunc(loads, func(l load) bool { return l.pace.long })
	for i, l := range loads {
		unfair, contested := unfairness(i, loads, paces)
		if !contested || paces[i].active == 0 {
			continue
		}
		p, target := &paces[i], max(l.share, level)
		if anyLong && l.pace.pause > 0 {
			// Beside long pauses every use swings, and only this error averages out.
			unfair = l.use - target
		}
		if unfair > tolerance && busy > saturated {
			p.unfairSamples = l.pace.unfairSamples + 1
		}
		if l.longest == 0 {
			continue
		}
		if p.backlog = l.nextBacklog(target, busy, p.unfairSamples > 0, elapsed); p.long {
			p.pause = maxPause
		} else if l.pace.pause > 0 || p.unfairSamples >= confirmSamples || unfair >= blatant {
			p.pause = nextPause(l.pace.pause, unfair, busy)
		}
	}
	return paces
}

// markActive returns new paces that say which containers are active. A driver may name only
// one process in each of its samples, so the more are active, the longer each can go unseen.
func markActive(loads []load) []pace {
	crowd := 0
	for _, l := range loads {
		crowd += min(l.pace.active, 1)
	}
	paces := make([]pace, len(loads))
	for i, l := range loads {
		paces[i].active = max(l.pace.active-1, 0)
		// In a long pause a container shows no use, however much it wants.
		if l.use > 0 || l.pace.long {
			paces[i].active = activeSamples * max(crowd/2, 1)
		}
	}
	return paces
}

// unfairness returns how much of its neighbours' shares a container takes, and whether any active neighbour has one.
// It is negative if the container has less than its share, or they all have more than theirs.
func unfairness(i int, loads []load, paces []pace) (unfair float64, contested bool) {
	want, total, largest := -1.0, 0.0, 0.0
	for j, l := range loads {
		total, largest = total+max(l.use-l.share, 0), max(largest, l.use-l.share)
		// One that is in long pauses is short of its share in some samples only because it is ahead in others.
		if j != i && paces[j].active > 0 && l.share > 0 && !l.pace.long {
			want, contested = max(want, l.share-l.use), true
		}
	}
	excess := loads[i].use - loads[i].share
	if excess > 0 {
		// Many containers that each take a little answer for what they take together.
		excess *= total / largest
	}
	return min(excess, want), contested
}

func nextPause(pause, unfair, busy float64) float64 {
	room := idleGain * (busy - saturated)
	if busy >= full {
		// The neighbours used all the time that the pause freed, so it may double.
		room += pause
	}
	if pause += min(fairGain*unfair, room); pause < minPause {
		return 0
	}
	return min(pause, maxPause)
}
