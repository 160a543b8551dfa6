package share

// HeartbeatLabel marks the Lease that a node's agent renews while it works. The Lease is
// in gpuslice's namespace, is held by the node's name, and is named HeartbeatPrefix and that name.
const (
	HeartbeatLabel  = "gpuslice.dev/heartbeat"
	HeartbeatPrefix = "gpuslice-agent."
)
