package roster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/gpuslice/gpuslice/api/share"
)

// Admit is the last check before a container is created. It returns why the
// container must not be, or else takes note that it runs.
//
// The kubelet may be ahead of the agent's watch. Admit waits for the watch to
// catch up until ctx ends, and then decides by the containers that run.
func (r *Roster) Admit(ctx context.Context, c Container) (err error) {
	r.awaitListing(ctx, c.Pod.UID)
	r.update(func() {
		e := r.enter(c.Pod)
		if e.Pod.Defect != "" {
			err = errors.New(e.Pod.Defect)
		} else if e.Pod.HasShare(c.Name) {
			err = r.check(e, c.Name)
		}
		if err == nil {
			r.run(c)
		}
	})
	return err
}

func (r *Roster) awaitListing(ctx context.Context, uid string) {
	for {
		r.mu.Lock()
		e, changed := r.pods[uid], r.changed
		listed := e != nil && e.Listing != nil
		r.mu.Unlock()
		if listed {
			return
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return
		}
	}
}

// Claim is what a container may use of one card.
type Claim struct {
	Pod       *Pod
	Container string
	// Use is zero on a card that the container was not given.
	share.Use
	Terminating bool
	// Refusal says why the container should never have started.
	Refusal error
}

// Claim returns what a container may use of a card, or false if it has no share.
//
// Without NRI a container's name is unknown until the API server reports it.
// Until then it is taken for the pod's largest on the card: whichever it is, it may use no more.
func (r *Roster) Claim(podUID, containerID, uuid string) (Claim, bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	e := r.pods[podUID]
	if e == nil {
		return Claim{}, false
	}
	name := e.Running[containerID]
	if name == "" && e.Listing != nil {
		name = e.Listing.Names[containerID]
	}
	if name == "" {
		name = e.Pod.largestOn(uuid)
	}
	if !e.Pod.HasShare(name) {
		return Claim{}, false
	}
	claim := Claim{Pod: e.Pod, Container: name, Use: e.Pod.Grant(name, uuid), Terminating: e.Listing != nil && e.Listing.Terminating}
	// Neither a card that is slow to answer nor a pod that may be long gone is a reason to end what already runs.
	if err := r.check(e, name); err != nil && !errors.Is(err, errUnknownCard) && !r.leansOnCheckpoint() {
		claim.Refusal = err
	}
	return claim, true
}

// leansOnCheckpoint reports whether any pod is known only from before the agent started.
func (r *Roster) leansOnCheckpoint() bool {
	for _, e := range r.pods {
		if e.Listing != nil && !e.Listing.fresh {
			return true
		}
	}
	return false
}

var errUnknownCard = errors.New("the node agent finds no such card")

// check admits a share container's pod, unless that would overbook a card.
func (r *Roster) check(e *entry, container string) error {
	if len(e.Pod.Allocation.Grants(container)) == 0 {
		return fmt.Errorf("container %q has a share, but the gpuslice scheduler gave it no card; recreate the pod without nodeName, and leave it to that scheduler", container)
	}
	if e.Admitted {
		return nil
	}
	r.admitStarted()
	if e.Admitted {
		return nil
	}
	if e.Listing == nil {
		// Bookings are out of date, and the pod's own is unknown: only what runs can be counted.
		wants := e.runningUse()
		if !slices.Contains(slices.Collect(maps.Values(e.Running)), container) {
			addGrants(wants, e.Pod.Allocation.Grants(container))
		}
		return r.fit(e, wants, (*entry).runningUse)
	}
	err := r.fit(e, e.Listing.Booked, (*entry).held)
	e.Admitted = err == nil
	return err
}

// admitStarted checks the pods that started unchecked, oldest first, so that of two that collide the newcomer loses.
func (r *Roster) admitStarted() {
	var started []*entry
	for _, e := range r.pods {
		if !e.Admitted && e.Listing != nil && !e.ended() && len(e.Listing.Names) > 0 {
			started = append(started, e)
		}
	}
	slices.SortFunc(started, func(a, b *entry) int {
		return cmp.Or(a.Listing.Started.Compare(b.Listing.Started), cmp.Compare(a.Pod.UID, b.Pod.UID))
	})
	for _, e := range started {
		e.Admitted = r.fit(e, e.Listing.Booked, (*entry).held) == nil
	}
}

// fit returns why a pod's wants don't fit beside what the others hold.
func (r *Roster) fit(e *entry, wants map[string]share.Use, held func(*entry) map[string]share.Use) error {
	for _, uuid := range slices.Sorted(maps.Keys(wants)) {
		usable, known := r.usableMiB[uuid]
		if !known {
			return fmt.Errorf("the pod was given card %s, but %w; see the node's GPUNode", uuid, errUnknownCard)
		}
		var taken share.Use
		for _, other := range r.pods {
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
