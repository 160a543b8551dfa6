package share

import (
	"strings"

	resourcev1 "k8s.io/api/resource/v1"
)

// DeviceNames is a way to name cards to NVIDIA's container runtime, in NVIDIA_VISIBLE_DEVICES.
type DeviceNames string

const (
	// DeviceNamesUUID is bare UUIDs. The runtime's mode cdi looks them up in a
	// CDI spec, and under the GPU Operator that spec names no card.
	DeviceNamesUUID DeviceNames = "UUID"
	// DeviceNamesQualified is CDI names for which the runtime needs no spec. Only its mode legacy refuses them.
	DeviceNamesQualified DeviceNames = "Qualified"
)

// For returns the names to use under a RuntimeClass or its handler. The toolkit's own
// installer, which the GPU Operator runs, gives the mode legacy a class of a fixed name.
func (n DeviceNames) For(runtimeClass string) DeviceNames {
	if n != DeviceNamesQualified || runtimeClass == "nvidia-legacy" {
		return DeviceNamesUUID
	}
	return n
}

// Annotation returns the key under which the extender writes a container's List.
func (n DeviceNames) Annotation(container string) string {
	if n == DeviceNamesQualified {
		return QualifiedDevicesPrefix + container
	}
	return DevicesPrefix + container
}

// List returns the names of the granted cards, split by commas.
func (n DeviceNames) List(grants []Grant) string {
	names := make([]string, len(grants))
	for i, grant := range grants {
		if names[i] = grant.UUID; n == DeviceNamesQualified {
			names[i] = "runtime.nvidia.com/gpu=" + grant.UUID
		}
	}
	return strings.Join(names, ",")
}

// DRADriver is the name under which NVIDIA's DRA driver publishes cards.
const DRADriver = "gpu.nvidia.com"

// DRADriverSlice returns the first by name of the ResourceSlices in which NVIDIA's DRA
// driver offers cards of the node. A node that has one could give a card out twice.
func DRADriverSlice(node string, slices []resourcev1.ResourceSlice) (name string, found bool) {
	for i := range slices {
		spec := &slices[i].Spec
		offers := spec.Driver == DRADriver && spec.NodeName != nil && *spec.NodeName == node && len(spec.Devices) > 0
		if offers && (!found || slices[i].Name < name) {
			name, found = slices[i].Name, true
		}
	}
	return name, found
}
