package pack

import (
	"cmp"
	"iter"
	"math"
	"slices"
)

// The weights of the terms of a node's value, in cards.
const (
	balanceWeight  = 0.07
	fedWeight      = 0.28
	lastCardWeight = 0.12
	largePodWeight = 0.4
	drainingWeight = 0.3
	headroomWeight = 0.02
)

// The commonest shapes of pod stand in for the rest, which bounds the time that valuing a node takes.
const (
	maxSmallShapes = 24
	maxLargeShapes = 16
)

// nodeFree is what a node has free, with its cards summed up.
type nodeFree struct {
	host       Host
	room       float64
	emptyCards int
	// kind is that of the first card. A node that mixes kinds is rare, and only gets a rougher value.
	kind int
}

func (c *inventory) freeOn(n *Node) nodeFree {
	v := nodeFree{host: n.host, room: n.room, emptyCards: n.emptyCards, kind: -1}
	if len(n.cards) > 0 {
		v.kind = c.find(&n.cards[0])
	}
	return v
}

// shape is a common shape of pod.
type shape struct {
	expectedPod
	weight float64
	// perCPUMilli and perMemoryMiB are the pods that one unit of each feeds.
	perCPUMilli, perMemoryMiB float64
}

// fed returns how many such pods this much CPU and memory is enough for.
func (s *shape) fed(h Host) float64 {
	const rounding = 1e-9
	byCPU, byMemory := float64(h.CPUMilli)*s.perCPUMilli, float64(h.MemoryMiB)*s.perMemoryMiB
	return lesser(byCPU, byMemory) + rounding
}

// lesser is min without its care for NaN and negative zero, which costs the innermost loop half its time.
func lesser(a, b float64) float64 {
	if a < b {
		return a
	}
	return b
}

// copies returns how many of a pod of whole cards fit.
func (s *shape) copies(v nodeFree) float64 {
	if v.emptyCards < s.wholeCards || !s.kinds.has(v.kind) {
		return 0
	}
	return math.Floor(min(float64(v.emptyCards)/float64(s.wholeCards), s.fed(v.host)))
}

// nodeValuer gives the part of a node's value that no single card shows: whether
// its cards have CPU and memory to go with them, and whether it can take a pod
// of several whole cards.
type nodeValuer struct {
	// small holds pods of up to one whole card, each weighted by its part of the forecast.
	small []shape
	// large holds pods of several whole cards, each weighted by the value of a place for one.
	large []shape
	// cardsPerCPUMilli and cardsPerMemoryMiB are the ratios in which the workload asks for each.
	cardsPerCPUMilli, cardsPerMemoryMiB float64
	headroom                            float64
}

func newNodeValuer(c *inventory, f *forecast, nodes iter.Seq[*Node]) nodeValuer {
	var cpuMilli, memoryMiB float64
	small, large := make([]expectedPod, 0, len(f.pods)), []expectedPod(nil)
	for _, e := range f.pods {
		cpuMilli += e.count * float64(e.host.CPUMilli)
		memoryMiB += e.count * float64(e.host.MemoryMiB)
		if e.wholeCards > 1 {
			large = append(large, e)
		} else {
			small = append(small, e)
		}
	}
	a := nodeValuer{
		small:    commonest(small, maxSmallShapes, f.size),
		large:    commonest(large, maxLargeShapes, f.size),
		headroom: headroomWeight / math.Sqrt(float64(f.observed+1)),
	}
	if cpuMilli > 0 {
		a.cardsPerCPUMilli = f.size / cpuMilli
	}
	if memoryMiB > 0 {
		a.cardsPerMemoryMiB = f.size / memoryMiB
	}
	a.priceLargePods(c, nodes)
	return a
}

// commonest returns the most frequent of the pods. Their weights add up to the
// part that all of the pods are of the forecast's size.
func commonest(pods []expectedPod, most int, forecastSize float64) []shape {
	sizeOf := func(pods []expectedPod) (size float64) {
		for _, e := range pods {
			size += e.count * e.size
		}
		return size
	}
	all := sizeOf(pods)
	slices.SortStableFunc(pods, func(a, b expectedPod) int { return cmp.Compare(b.count, a.count) })
	pods = pods[:min(most, len(pods))]
	scale := all / sizeOf(pods) / forecastSize
	shapes := make([]shape, len(pods))
	for i, e := range pods {
		shapes[i] = shape{
			expectedPod:  e,
			weight:       e.count * e.size * scale,
			perCPUMilli:  1 / float64(max(e.host.CPUMilli, 1)),
			perMemoryMiB: 1 / float64(max(e.host.MemoryMiB, 1)),
		}
	}
	return shapes
}

// priceLargePods weights each large pod by the square of the pressure on the
// places that it has left: next to nothing while they are plenty, and more than
// any other term once they are too few.
func (a *nodeValuer) priceLargePods(c *inventory, nodes iter.Seq[*Node]) {
	if len(a.large) == 0 {
		return
	}
	var places [maxLargeShapes]float64
	for n := range nodes {
		v := c.freeOn(n)
		for i := range a.large {
			places[i] += a.large[i].copies(v)
		}
	}
	for i := range a.large {
		s := &a.large[i]
		pressure := c.pressure(s.weight, places[i]*s.size)
		s.weight = largePodWeight * s.size * pressure * pressure
	}
}

// plenty is how many times over a node can feed its cards before more CPU or memory is worth nothing.
// Without this bound a node's last card would be its dearest, and pods would move on to an empty node.
const plenty = 4

// balance returns the geometric mean of a node's room and of the cards that it can feed.
func balance(room, fed float64) float64 { return math.Sqrt(room * lesser(fed, plenty*room)) }

func (a *nodeValuer) value(v nodeFree) float64 {
	if v.room == 0 {
		// CPU and memory with no card beside them are free for pods that need no GPU.
		return 0
	}
	// Balance: the geometric mean of cards and CPU falls least where the node has
	// them in the pod's own ratio, so a pod that needs much CPU goes to a node
	// that has much. The second term does the same for memory.
	value := balanceWeight * (balance(v.room, float64(v.host.CPUMilli)*a.cardsPerCPUMilli) +
		balance(v.room, float64(v.host.MemoryMiB)*a.cardsPerMemoryMiB))
	var fedRoom, fedAtAll float64
	for i := range a.small {
		s := &a.small[i]
		fed := s.fed(v.host)
		fedRoom += s.weight * lesser(v.room, fed*s.size)
		if fed >= 1 {
			fedAtAll += s.weight
		}
	}
	// Fed room: cards beyond what the node's CPU and memory can feed are stranded.
	value += fedWeight * fedRoom
	// Last card: with too little CPU or memory for even one pod, every card is stranded.
	value += lastCardWeight * fedAtAll * min(v.room, 1)
	for i := range a.large {
		if s := &a.large[i]; s.kinds.has(v.kind) {
			// Large pods: each place for one counts. A node that nearly has such a
			// place counts a little, since it gets one when its pods leave.
			nearly := min(v.room/s.size, 1)
			value += s.weight * (s.copies(v) + drainingWeight*nearly*nearly)
		}
	}
	// Headroom: a large pod may come though none has yet, so keep empty cards
	// together. This fades as the pods seen make that less likely.
	return value + a.headroom*float64(v.emptyCards*v.emptyCards)
}
