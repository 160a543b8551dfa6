package warden

import (
	"errors"
	"time"

	"github.com/gpuslice/gpuslice/api/v1alpha1"
)

// Inventory is what the driver says of the node.
type Inventory struct {
	DriverVersion string
	// DriverErr is why the driver cannot be used.
	DriverErr error
	Cards     []v1alpha1.Card
}

// Inventory returns the cards, or false while the first answers are awaited.
func (w *Warden) Inventory() (Inventory, bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	inventory := Inventory{DriverVersion: w.version, DriverErr: w.driverErr}
	if w.driver == nil && w.driverErr == nil {
		inventory.DriverErr = errors.New("the driver does not answer")
	}
	for _, c := range w.cards {
		card := v1alpha1.Card{
			UUID: c.told.uuid, Index: int32(c.index), Model: c.told.model,
			TotalMemoryMiB: c.told.totalMiB, UsableMemoryMiB: c.told.usableMiB, ForeignMemoryMiB: c.told.foreignMiB,
			State: c.told.state, Message: c.told.message, Levels: c.told.levels,
		}
		if len(w.distances) == len(w.cards) {
			card.Distances = w.distances[c.index]
		}
		inventory.Cards = append(inventory.Cards, card)
	}
	return inventory, w.settled()
}

// CardUse is a card's last sample.
type CardUse struct {
	UsedBytes uint64
	// Busy is the part of the time in which a kernel ran. Sampled says whether the card tells it.
	Busy    float64
	Sampled bool
	// At is when its processes were last listed, or zero.
	At    time.Time
	Kills int
}

// Tally is what has been done to a container since the agent started.
type Tally struct {
	Kills     int
	Throttled time.Duration
}

// CardUse returns the last sample of the card with the UUID.
func (w *Warden) CardUse(uuid string) CardUse {
	w.mu.Lock()
	defer w.mu.Unlock()
	c := w.cardByUUID(uuid)
	if c == nil {
		return CardUse{}
	}
	return CardUse{UsedBytes: c.usedBytes, Busy: c.busy, Sampled: c.info.SamplesProcesses, At: c.sampledAt, Kills: c.kills}
}

// ContainerUse returns a container's memory and its part of the time on a card, as last sampled.
func (w *Warden) ContainerUse(podUID, container, uuid string) (bytes uint64, busy float64) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if c := w.cardByUUID(uuid); c != nil {
		for _, t := range c.tenants {
			if t.Pod.UID == podUID && t.Container == container {
				bytes, busy = bytes+t.bytes(), busy+t.use
			}
		}
	}
	return bytes, busy
}

// Tally returns what has been done to a container.
func (w *Warden) Tally(podUID, container string) Tally {
	w.mu.Lock()
	defer w.mu.Unlock()
	if tally := w.tallies[containerKey{podUID, container}]; tally != nil {
		return *tally
	}
	return Tally{}
}
