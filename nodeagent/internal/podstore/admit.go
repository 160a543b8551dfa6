package podstore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/gpuslice/gpuslice/api/share"
)

// Admit returns why a container must not be created, or else records that it runs.
//
// The kubelet may be ahead of the agent's watch. Admit waits for the watch to
// catch up until ctx ends, and then decides by the containers that run.
func (st *Store) Admit(ctx context.Context, c Container) (err error) {
	st.awaitListing(ctx, c.Pod.UID)
	st.update(func(s *Snapshot) {
		e := s.enter(c.Pod)
		if e.Pod.Defect != "" {
			err = errors.New(e.Pod.Defect)
		} else if e.Pod.HasShare(c.Name) {
			s.admitStarted()
			err = s.check(e, c.Name)
			e.Admitted = e.Admitted || err == nil && e.Listing != nil
		}
		if err == nil {
			e.Running[c.ID] = c.Name
		}
	})
	return err
}

func (st *Store) awaitListing(ctx context.Context, uid string) {
	for s := st.Snapshot(); s.pods[uid] == nil || s.pods[uid].Listing == nil; s = st.Snapshot() {
		select {
		case <-s.outdated:
		case <-ctx.Done():
			return
		}
	}
}

var errUnknownCard = errors.New("the node agent finds no such card")

// check returns why a share container may not run: it has no card, or its pod would overbook one.
func (s *Snapshot) check(e *entry, container string) error {
	if len(e.Pod.Allocation.Grants(container)) == 0 {
		return fmt.Errorf("container %q has a share, but the gpuslice scheduler gave it no card; recreate the pod without nodeName, and leave it to that scheduler", container)
	}
	if e.Admitted {
		return nil
	}
	if e.Listing == nil {
		// Bookings are out of date, and the pod's own is unknown: only what runs can be counted.
		wants := e.runningUse()
		if !slices.Contains(slices.Collect(maps.Values(e.Running)), container) {
			addGrants(wants, e.Pod.Allocation.Grants(container))
		}
		return s.fit(e, wants, (*entry).runningUse)
	}
	return s.fit(e, e.Listing.Booked, (*entry).held)
}

// admitStarted admits the pods that started without Admit, oldest first, so that of two that collide the newer is refused.
func (s *Snapshot) admitStarted() {
	var started []*entry
	for _, e := range s.pods {
		if !e.Admitted && e.Listing != nil && !e.ended() && len(e.Listing.Names) > 0 {
			started = append(started, e)
		}
	}
	slices.SortFunc(started, func(a, b *entry) int {
		return cmp.Or(a.Listing.Started.Compare(b.Listing.Started), cmp.Compare(a.Pod.UID, b.Pod.UID))
	})
	for _, e := range started {
		e.Admitted = s.fit(e, e.Listing.Booked, (*entry).held) == nil
	}
}

// fit returns why what a pod wants of each card does not fit beside what the other pods hold.
func (s *Snapshot) fit(e *entry, wants map[string]share.Use, held func(*entry) map[string]share.Use) error {
	for _, uuid := range slices.Sorted(maps.Keys(wants)) {
		usable, known := s.usableMiB[uuid]
		if !known {
			return fmt.Errorf("the pod was given card %s, but %w; see the node's GPUNode", uuid, errUnknownCard)
		}
		var taken share.Use
		for _, other := range s.pods {
			if other != e && !other.ended() {
				taken = taken.Plus(held(other)[uuid])
			}
		}
		const fix = "it starts when they leave, or recreate it to have it placed anew"
		switch want := wants[uuid]; {
		case taken.MemoryMiB+want.MemoryMiB > usable:
			return fmt.Errorf("the pod would overbook card %s: it was given %d MiB, and other pods hold %d of %d MiB; %s",
				uuid, want.MemoryMiB, taken.MemoryMiB, usable, fix)
		case taken.ComputeMilli+want.ComputeMilli > share.WholeCompute:
			return fmt.Errorf("the pod would overbook card %s: it was given %g%% of its compute, and other pods hold %g%%; %s",
				uuid, float64(want.ComputeMilli)/10, float64(taken.ComputeMilli)/10, fix)
		}
	}
	return nil
}

// BookedMiB returns the memory of a card that is promised to pods, whether or not they have started.
func (s *Snapshot) BookedMiB(uuid string) (mib int64) {
	for _, e := range s.pods {
		if e.Listing == nil {
			mib += e.runningUse()[uuid].MemoryMiB
		} else if !e.ended() {
			mib += e.Listing.Booked[uuid].MemoryMiB
		}
	}
	return mib
}

// held returns what a pod holds of each card: its booking once it is admitted,
// and after a forced deletion whatever still runs.
func (e *entry) held() map[string]share.Use {
	switch {
	case e.Listing == nil:
		return e.runningUse()
	case e.Admitted:
		return e.Listing.Booked
	default:
		return nil
	}
}

func (e *entry) runningUse() map[string]share.Use {
	use := map[string]share.Use{}
	for _, name := range e.Running {
		addGrants(use, e.Pod.Allocation.Grants(name))
	}
	return use
}

func addGrants(use map[string]share.Use, grants []share.Grant) {
	for _, g := range grants {
		use[g.UUID] = use[g.UUID].Plus(g.Use)
	}
}
