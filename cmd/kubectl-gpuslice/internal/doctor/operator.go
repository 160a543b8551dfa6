package doctor

import (
	"slices"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/version"

	"github.com/gpuslice/gpuslice/cmd/kubectl-gpuslice/internal/cluster"
)

const (
	// deployLabel starts the labels by which the GPU Operator turns each of its parts on for a node.
	deployLabel = "nvidia.com/gpu.deploy."
	// clientLabel is taken away while the operator replaces a node's driver.
	clientLabel = deployLabel + "client"
)

var (
	// firstInCDIMode is the first operator whose nvidia handler looks names up in a CDI spec.
	firstInCDIMode = version.MajorMinor(25, 10)
	// firstWithClientLabel is the first operator that sets and flips clientLabel by itself.
	firstWithClientLabel = version.MajorMinor(26, 7)
)

func checkOperator(c state, found *findings) {
	serves := func(node corev1.Node) bool { return node.Labels[deployLabel+"operator-validator"] != "" }
	if c.Operator == nil || !slices.ContainsFunc(c.Nodes.Items, serves) {
		return
	}
	checkOperatorSettings(c.Operator, found)
	for i := range c.DaemonSets.Items {
		checkDeviceNames(c.Operator, &c.DaemonSets.Items[i], found)
	}
}

// checkDeviceNames finds an installation that has kept the values of an older preset.
func checkDeviceNames(operator *cluster.Operator, agent *appsv1.DaemonSet, found *findings) {
	v, err := version.ParseGeneric(operator.Validator.Version)
	if err != nil || v.LessThan(firstInCDIMode) || !operator.CDI.On() || !operator.Toolkit.On() {
		return
	}
	args := sets.New(agent.Spec.Template.Spec.Containers[0].Args...)
	if args.HasAll("--hand-over=Env", "--runtime-class=nvidia") && !args.Has("--device-names=Qualified") {
		found.fault("its runtime cannot resolve a bare UUID, so no share container starts", "set the chart's handOver.deviceNames=Qualified, as the preset does")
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
