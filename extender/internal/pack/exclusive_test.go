package pack

import (
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuslice/gpuslice/api/share"
)

func TestAnExclusiveShareHasItsCardToItselfAndKeepsItsLimit(t *testing.T) {
	demandOf := func(s share.Share) *Demand {
		return NewDemand(&share.Limits{Containers: []share.ContainerLimits{{Name: "main", Share: s}}}, nil, Host{})
	}
	exclusive, small := demandOf(share.Share{Cards: 1, MemoryMiB: 8000, Exclusive: true}), demandOf(share.Share{Cards: 1, MemoryMiB: 1})
	placer, err := NewPlacer(Pack)
	if err != nil {
		t.Fatal(err)
	}
	empty := NewNode([]Card{{UUID: "a", UsableMiB: 16000}}, Host{})

	placed, refusal := placer.Place(exclusive, empty)
	if refusal.Refused() {
		t.Fatal(refusal)
	}
	recorded := placed.Allocation.Booked(&corev1.PodSpec{Containers: []corev1.Container{{Name: "main"}}})["a"].MemoryMiB
	if limit := placed.Allocation.Grants("main")[0].MemoryMiB; limit != 8000 || recorded != 16000 {
		t.Errorf("the record gives a limit of %d MiB and books %d, want 8000 and 16000", limit, recorded)
	}
	if !placer.Check(small, empty.With(placed)).Refused() {
		t.Error("another share joins it")
	}
	if first, _ := placer.Place(small, empty); !placer.Check(exclusive, empty.With(first)).Refused() {
		t.Error("it joins another share")
	}
	if !placer.Check(exclusive, NewNode([]Card{{UUID: "a", UsableMiB: 7999}}, Host{})).Refused() {
		t.Error("it takes a card that is smaller than its limit")
	}
}
