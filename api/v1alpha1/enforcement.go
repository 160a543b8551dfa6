package v1alpha1

// Enforcement says what happens to a container that passes its share.
type Enforcement struct {
	// Memory is what happens past the memory limit. The default is Kill.
	// +optional
	Memory MemoryAction `json:"memory,omitempty"`
	// Compute is what happens past the compute share while a neighbour is
	// short of its own. The default is Throttle.
	// +optional
	Compute ComputeAction `json:"compute,omitempty"`
}

// MemoryAction is the answer to a container that passes its memory limit.
// +kubebuilder:validation:Enum=Kill;Warn
type MemoryAction string

// The answers to a memory overrun.
const (
	MemoryKill MemoryAction = "Kill"
	MemoryWarn MemoryAction = "Warn"
)

// ComputeAction is the answer to a container that passes its compute share.
// +kubebuilder:validation:Enum=Throttle;Warn
type ComputeAction string

// The answers to a compute overrun.
const (
	ComputeThrottle ComputeAction = "Throttle"
	ComputeWarn     ComputeAction = "Warn"
)

// Levels says how firmly a card can hold a share.
type Levels struct {
	// Memory is how the memory limit is held.
	Memory MemoryLevel `json:"memory"`
	// Compute is how the compute share is held.
	Compute ComputeLevel `json:"compute"`
}

// MemoryLevel is how a card holds memory limits.
// +kubebuilder:validation:Enum=Driver;Gate;Watchdog;None
type MemoryLevel string

const (
	// MemoryLevelDriver makes an allocation past the limit fail.
	MemoryLevelDriver MemoryLevel = "Driver"
	// MemoryLevelGate does the same from outside the driver, by answering the container's calls to it.
	MemoryLevelGate MemoryLevel = "Gate"
	// MemoryLevelWatchdog kills GPU processes once they have passed the limit.
	MemoryLevelWatchdog MemoryLevel = "Watchdog"
	// MemoryLevelNone holds no limit, so the card is offered only whole.
	MemoryLevelNone MemoryLevel = "None"
)

// ComputeLevel is how a card holds compute shares.
// +kubebuilder:validation:Enum=Throttle;None
type ComputeLevel string

const (
	// ComputeLevelThrottle pauses a container that takes a neighbour's share.
	ComputeLevelThrottle ComputeLevel = "Throttle"
	// ComputeLevelNone books compute without enforcing it.
	ComputeLevelNone ComputeLevel = "None"
)
