package gpu

import (
	"sync"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
)

// Finder opens single cards by UUID. It asks no other card anything, so one that hangs does not hold it up.
type Finder struct {
	Library Library

	mu     sync.Mutex
	driver *driver
}

// Card starts NVML, if that has not yet succeeded, and opens a card.
func (f *Finder) Card(uuid string) (Card, error) {
	d, err := f.open()
	if err != nil {
		return nil, err
	}
	if !d.has("nvmlDeviceGetHandleByUUID") {
		return nil, ErrUnsupported
	}
	device, ret := d.lib.DeviceGetHandleByUUID(uuid)
	if ret != nvml.SUCCESS {
		return nil, check("opening the card", ret)
	}
	return &card{driver: d, device: device}, nil
}

func (f *Finder) open() (*driver, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.driver == nil {
		d, err := f.Library.Open()
		if err != nil {
			return nil, err
		}
		f.driver = d.(*driver)
	}
	return f.driver, nil
}
