package pack

import "github.com/gpuslice/gpuslice/api/share"

// historyLength is the number of recent pods from which the workload is learnt. Older ones are forgotten.
const historyLength = 4096

// history holds the latest demands.
type history struct {
	recent []*Demand
	// oldest is the index that is overwritten next, once recent is full.
	oldest int
}

func (h *history) add(d *Demand) {
	if len(h.recent) < historyLength {
		h.recent = append(h.recent, d)
		return
	}
	h.recent[h.oldest], h.oldest = d, (h.oldest+1)%historyLength
}

// kindSet is a set of indexes into inventory.kinds.
type kindSet uint16

func (s kindSet) has(kind int) bool { return kind >= 0 && s&(1<<kind) != 0 }

// expectedPod is one shape of pod, and how many more of it are expected.
type expectedPod struct {
	count float64
	host  Host
	// size is the room that the pod takes, in cards of the mean size.
	size float64
	// wholeCards is the number of cards that it takes all of.
	wholeCards int
	// kinds holds the kinds of card that all of its shares can use.
	kinds kindSet
}

// expectedShare is one shape of share on one card, and how many more of it are expected.
type expectedShare struct {
	share.Share
	count float64
	// size is what the share takes of a card of the mean size.
	size  parts
	kinds kindSet
}

// forecast is the pods that would take all of the cluster's free room, if they
// came in the same mix as the recent ones. Pods with no share are left out, and
// so are those that no card could take.
type forecast struct {
	pods   []expectedPod
	shares []expectedShare
	// size is the sum of the pods' sizes.
	size float64
	// observed is the number of pods on which the forecast rests.
	observed int
}

func (h *history) forecast(c *inventory, s *eligibility) forecast {
	tallies := h.tally()
	f := forecast{pods: make([]expectedPod, 0, len(tallies)), shares: make([]expectedShare, 0, len(tallies))}
	for _, t := range tallies {
		f.add(c, s, t)
	}
	var asked parts
	for _, e := range f.shares {
		for r := range resources {
			asked[r] += e.count * e.size[r]
		}
	}
	if asked[memory] == 0 || c.free[memory] == 0 {
		return forecast{observed: f.observed}
	}
	// The mix repeats until the first of the two resources runs out.
	repeats := c.free[memory] / asked[memory]
	if asked[compute] > 0 && c.free[compute] > 0 {
		repeats = min(repeats, c.free[compute]/asked[compute])
	}
	for i := range f.pods {
		f.pods[i].count *= repeats
	}
	for i := range f.shares {
		f.shares[i].count *= repeats
	}
	f.size *= repeats
	return f
}

func (f *forecast) add(c *inventory, s *eligibility, t tally) {
	pod, known := expectedPod{count: float64(t.count), host: t.demand.host, kinds: ^kindSet(0)}, len(f.shares)
	for i, request := range t.demand.requests {
		// An init container mostly reuses the room of a container after it.
		if request.transient && i > 0 {
			continue
		}
		e := expectedShare{
			Share: request.Share,
			count: float64(t.count * request.Cards),
			size:  partsOf(request.On(c.meanCardMiB), c.meanCardMiB),
			kinds: usableKinds(c, s, t.demand, request.Share),
		}
		f.shares = append(f.shares, e)
		pod.kinds &= e.kinds
		pod.size += float64(request.Cards) * e.size.larger()
		if level(e.size.larger()) == levels {
			pod.wholeCards += request.Cards
		}
	}
	if pod.size == 0 || pod.kinds == 0 {
		f.shares = f.shares[:known]
		return
	}
	f.pods = append(f.pods, pod)
	f.size += pod.count * pod.size
	f.observed += t.count
}

type tally struct {
	demand *Demand
	count  int
}

// tally counts the recent demands by shape.
func (h *history) tally() []tally {
	var tallies []tally
	index := map[uint64]int{}
	for _, d := range h.recent {
		at, found := index[d.shape]
		if !found {
			at = len(tallies)
			index[d.shape], tallies = at, append(tallies, tally{demand: d})
		}
		tallies[at].count++
	}
	return tallies
}

func usableKinds(c *inventory, s *eligibility, d *Demand, asked share.Share) (kinds kindSet) {
	for i, k := range c.kinds {
		card := Card{Model: k.model, UsableMiB: k.usableMiB, WholeOnly: k.wholeOnly}
		if cause, _, _ := s.obstacle(d, &card, asked.On(k.usableMiB)); cause == Fits {
			kinds |= 1 << i
		}
	}
	return kinds
}
