package main

import (
	"fmt"
	"slices"

	"github.com/gpuslice/gpuslice/e2e/internal/driver"
)

// Values of nvml.h's enumerations.
const (
	topologyInternal, topologySingleSwitch, topologyNode, topologySystem uint32 = 0, 10, 40, 50
	p2pOK, p2pNotSupported                                               uint32 = 0, 5
	remoteGPU, remoteSwitch                                              uint32 = 0, 2
	p2pOverNVLink                                                               = 2
)

// pciInfo is nvmlPciInfo_t.
type pciInfo struct {
	LegacyBusID                              [16]byte
	Domain, Bus, Device, DeviceID, Subsystem uint32
	BusID                                    [32]byte
}

// pciInfoOf describes the card with the given index, or the NVSwitch.
func pciInfoOf(index int) answer {
	info := pciInfo{Bus: uint32(0x10 + index), DeviceID: 0x1eb810de}
	copy(info.LegacyBusID[:], fmt.Sprintf("0000:%02X:00.0", info.Bus))
	copy(info.BusID[:], fmt.Sprintf("00000000:%02X:00.0", info.Bus))
	return value(info)
}

func commonAncestor(m *machine, c *card, r request) answer {
	switch other := m.cardAt(r.A); {
	case other == nil:
		return refuse(invalidArgument)
	case other == c:
		return value(topologyInternal)
	case c.PCIeSwitch != "" && c.PCIeSwitch == other.PCIeSwitch:
		return value(topologySingleSwitch)
	case c.NUMANode == other.NUMANode:
		return value(topologyNode)
	}
	return value(topologySystem)
}

func p2pStatus(m *machine, c *card, r request) answer {
	other := m.cardAt(r.A)
	if other == nil {
		return refuse(invalidArgument)
	}
	linked := slices.Contains(c.NVLinks, other.index) ||
		slices.Contains(c.NVLinks, driver.NVSwitch) && slices.Contains(other.NVLinks, driver.NVSwitch)
	if linked || r.B != p2pOverNVLink && c.NUMANode == other.NUMANode {
		return value(p2pOK)
	}
	return value(p2pNotSupported)
}

// onLink makes a call about the NVLink in A out of one about what is at its other end.
func onLink(describe func(remote int) answer) cardCall {
	return func(_ *machine, c *card, r request) answer {
		switch {
		case len(c.NVLinks) == 0:
			return refuse(notSupported)
		case r.A >= uint64(len(c.NVLinks)):
			return refuse(invalidArgument)
		}
		return describe(c.NVLinks[r.A])
	}
}

func remoteDeviceType(remote int) answer {
	if remote == driver.NVSwitch {
		return value(remoteSwitch)
	}
	return value(remoteGPU)
}
