package share

import "fmt"

// MemoryFractionVariable holds a container's FrameworkFraction.
const MemoryFractionVariable = "GPUSLICE_MEMORY_FRACTION"

// ContextMiB is the room that is left for a CUDA context. One takes 516 to 608 MiB on an H100.
const ContextMiB = 640

// FrameworkFractionLength is the length of every FrameworkFraction.
const FrameworkFractionLength = len("0.12345678")

// FrameworkFraction returns the part of the memory that a container sees which a framework may take for itself:
// the limit, less room for the CUDA context, or half of a limit that is too small for that.
//
// It is under 1 even where a container sees only its share, because vLLM refuses to start unless that much is free.
// It always has eight decimals. So the least of several sorts first, and the node agent can find the number
// in arguments that the kubelet has already expanded.
func FrameworkFraction(limitMiB, visibleMiB int64) string {
	const whole = 100_000_000
	halves := 2*limitMiB - min(2*ContextMiB, limitMiB)
	return fmt.Sprintf("0.%08d", halves*whole/(2*max(visibleMiB, limitMiB, 1)))
}
