package image

import "path/filepath"

// Shipped lists the programs that gpuslice ships as images.
var Shipped = []string{"gpuslice-webhook", "gpuslice-extender", "gpuslice-agent"}

// ForProgram describes the image of one of the shipped programs, which lies in dir.
func ForProgram(dir, program, tag string) Image {
	img := Image{Name: "localhost/" + program + ":" + tag, Programs: []string{filepath.Join(dir, program)}, User: "65532:65532"}
	if program == "gpuslice-agent" {
		img.User = "0"
		// NVIDIA's libnvidia-ml.so.1 needs these, though the agent itself does not.
		img.Libraries = []string{"libdl.so.2", "libm.so.6", "libpthread.so.0", "librt.so.1"}
	}
	return img
}
