// Command pause waits to be terminated. It holds a pod's namespaces, and serves
// as a workload that uses no GPU.
package main

import (
	"os"
	"os/signal"
	"syscall"
)

func main() {
	terminated := make(chan os.Signal, 1)
	signal.Notify(terminated, syscall.SIGINT, syscall.SIGTERM)
	<-terminated
}
