// Command gpuslice-gate answers one container's calls to the GPU driver. The node agent starts it.
package main

import (
	"log"

	"github.com/gpuslice/gpuslice/nodeagent/internal/gate"
)

func main() {
	gate.MainIfAsked()
	log.Fatal("gpuslice-gate is started by gpuslice-agent, and not by hand")
}
