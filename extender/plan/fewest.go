package plan

import (
	"cmp"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/types"

	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/extender/internal/ledger"
	"github.com/gpuslice/gpuslice/extender/internal/pack"
	"github.com/gpuslice/gpuslice/extender/internal/placement"
)

// maxRounds bounds how often the shares are packed anew, each time around those that found no place before.
const maxRounds = 3

// Packing is the running shares on the fewest nodes that were found.
type Packing struct {
	Footprint
	// Spare names the nodes with cards that it leaves out.
	Spare []string `json:"spare"`
	// Staying counts the pods that were left where they are: those with rules about other pods, and those that found no other place.
	Staying int `json:"staying"`
}

// Fewest packs the running shares anew, the largest first. It is never worse than the cluster as it is.
// Where it names no pod or container, a share keeps the size that it has.
func (p *Planner) Fewest(sizes Sizes) Packing {
	var staying, moving []*ledger.Pod
	for i, pod := range p.pods {
		if needsNode(pod) {
			pod = resized(pod, &p.cluster.Pods[i], sizes[pod.NamespacedName])
		}
		switch {
		case pod == nil || !pod.Bound() || pod.Terminating:
		case needsNode(pod) && !minds(pod):
			moving = append(moving, pod)
		default:
			staying = append(staying, pod)
		}
	}
	slices.SortStableFunc(moving, largestFirst)
	for range maxRounds {
		t, placed, homeless := p.repack(staying, moving)
		if len(homeless) == 0 && footprint(t, isNeeded).Nodes <= p.InUse().Nodes {
			return newPacking(t, staying)
		}
		if len(homeless) == 0 {
			break
		}
		staying, moving = append(staying, homeless...), placed
	}
	staying = append(staying, moving...)
	return newPacking(p.newTrial(pack.BestFit, staying, nil), staying)
}

// minds reports whether a pod has rules about other pods, which hold only while those stay too.
func minds(pod *ledger.Pod) bool {
	affinity := pod.Constraints.Affinity
	return len(pod.Repels()) > 0 || pod.Constraints.MustSpread ||
		affinity != nil && affinity.PodAffinity != nil && len(affinity.PodAffinity.RequiredDuringSchedulingIgnoredDuringExecution) > 0
}

func newPacking(t placement.Trial, staying []*ledger.Pod) Packing {
	packing := Packing{Footprint: footprint(t, isNeeded), Spare: []string{}}
	for _, pod := range staying {
		if needsNode(pod) {
			packing.Staying++
		}
	}
	for n := range t.Nodes {
		if hasCards(n) && !isNeeded(n) {
			packing.Spare = append(packing.Spare, n.Name)
		}
	}
	return packing
}

// repack places the moving pods around the staying ones, and sorts them by whether it could.
func (p *Planner) repack(staying, moving []*ledger.Pod) (t placement.Trial, placed, homeless []*ledger.Pod) {
	// The pods run already, so of their quotas only the limits on models can matter.
	quotas := slices.Clone(p.cluster.Quotas)
	for i := range quotas {
		quotas[i].Spec = v1alpha1.GPUQuotaSpec{Models: quotas[i].Spec.Models}
	}
	f := firstFit{Trial: p.newTrial(pack.BestFit, staying, quotas), passed: map[likeness]int{}}
	booked := map[string]float64{}
	for n := range f.Nodes {
		if isNeeded(n) {
			f.open = append(f.open, n)
		} else if hasCards(n) {
			f.closed = append(f.closed, n)
			for _, pod := range p.trial.Node(n.Name).Pods {
				booked[n.Name] += float64(pod.BookedMiB())
			}
		}
	}
	// The nodes that hold most today are kept first.
	slices.SortStableFunc(f.closed, func(a, b *ledger.NodeInfo) int { return cmp.Compare(booked[b.Name], booked[a.Name]) })
	for _, pod := range moving {
		if f.place(pod.Replacement()) {
			placed = append(placed, pod)
		} else {
			homeless = append(homeless, pod)
		}
	}
	return f.Trial, placed, homeless
}

// firstFit puts each pod on the first open node that has room, and opens another only if none has.
type firstFit struct {
	placement.Trial
	open, closed []*ledger.NodeInfo
	// passed counts the open nodes that have refused a sort of pod. Nodes only fill up, so they would again.
	passed map[likeness]int
}

// likeness is equal for pods that fit on the same nodes.
type likeness struct {
	shape, namespace, claims string
	controller               types.UID
}

func likenessOf(t placement.Trial, pod *ledger.Pod) likeness {
	like := likeness{shape: pod.Constraints.Shape(), claims: strings.Join(pod.Constraints.Claims, ",")}
	if like.claims != "" || len(t.Quotas(pod.Namespace)) > 0 {
		like.namespace = pod.Namespace
	}
	if pod.Demand.AntiAffinity() != "" || minds(pod) {
		like.controller = cmp.Or(pod.Controller, pod.UID)
	}
	return like
}

func (f *firstFit) place(pod *ledger.Pod) bool {
	like, c := likenessOf(f.Trial, pod), f.For(pod)
	var room *ledger.Assumption
	fits := func(n *ledger.NodeInfo) bool {
		if n.View.MayFit(pod.Demand) && n.View.Hosts(pod.Demand) && c.Admits(n, nil) {
			room, _ = c.Fit(n)
		}
		return room != nil
	}
	at := f.passed[like]
	for at < len(f.open) && !fits(f.open[at]) {
		at++
	}
	f.passed[like] = at
	if room == nil {
		next := slices.IndexFunc(f.closed, fits)
		if next < 0 {
			return false
		}
		f.open = append(f.open, f.closed[next])
		f.closed = slices.Delete(f.closed, next, next+1)
	}
	// Trial.Place would make this a hold, and a node counts as needed only for its bound pods.
	pod.Node, pod.Booked = room.Node, room.Booked
	f.Snapshot = f.Edit(room.Node, func(n *ledger.NodeInfo) { n.Pods = append(n.Pods, pod) })
	f.open[at] = f.Node(room.Node)
	return true
}
