package doctor

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/version"

	"github.com/gpuslice/gpuslice/cmd/kubectl-gpuslice/internal/cluster"
)

const (
	// deployLabel starts the labels by which the GPU Operator turns each of its parts on for a node.
	deployLabel = "nvidia.com/gpu.deploy."
	// clientLabel is taken away while the operator replaces a node's driver.
	clientLabel = deployLabel + "client"
)

// firstWithClientLabel is the first operator that sets and flips clientLabel by itself.
var firstWithClientLabel = version.MajorMinor(26, 7)

func checkOperator(c state, found *findings) {
	if slices.ContainsFunc(c.Nodes.Items, func(node corev1.Node) bool { return node.Labels[deployLabel+"operator-validator"] != "" }) {
		checkOperatorSettings(c.Operator, found)
	}
}

// checkOperatorSettings finds what would trouble the operator itself on a node that shares.
func checkOperatorSettings(operator *cluster.Operator, found *findings) {
	if operator == nil {
		return
	}
	if operator.DevicePlugin.On() {
		found.warn("its validator waits for nvidia.com/gpu on every node, so it fails on one that shares, and a driver upgrade leaves that node cordoned",
			stopOperatorsPlugin+"; if other nodes need the plugin, run it there from its own chart")
	}
	// With NVIDIADriver objects, these settings are not the ClusterPolicy's.
	driver := operator.Driver
	if !driver.On() || driver.UseNvidiaDriverCRD {
		return
	}
	if driver.UpgradePolicy.AutoUpgrade || !driver.Manager.Env.Has("ENABLE_AUTO_DRAIN", "true") {
		found.warn("a driver upgrade evicts no share pod, and then cannot unload the driver",
			"set the GPU Operator's driver.upgradePolicy.autoUpgrade=false, and ENABLE_AUTO_DRAIN=true in driver.manager.env; or drain each node by hand")
	}
	v, err := version.ParseGeneric(operator.Validator.Version)
	if err == nil && v.LessThan(firstWithClientLabel) && !driver.Manager.Env.Has("NODE_LABEL_FOR_GPU_POD_EVICTION", clientLabel) {
		found.warn("version "+v.String()+" does not stop the agent for a driver upgrade",
			"set NODE_LABEL_FOR_GPU_POD_EVICTION="+clientLabel+" in the GPU Operator's driver.manager.env")
	}
}
