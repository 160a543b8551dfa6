package doctor

import (
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/cmd/kubectl-gpuslice/internal/cluster"
)

// handOver is what a preset needs of the container runtime.
type handOver int

const (
	throughNRI handOver = iota
	throughRuntimeClass
	throughDefaultRuntime
)

// preset describes one of the chart's presets.
type preset struct {
	name     string
	handOver handOver
	// selectsClient says that the agent runs only on nodes with the operator's client label.
	selectsClient bool
	// taint is the key of one that share pods tolerate, beside nvidia.com/gpu.
	taint string
	// stopPlugin says how to take the device plugin off a node.
	stopPlugin string
}

const (
	stopOperatorsPlugin = "set the GPU Operator's devicePlugin.enabled=false"
	stopOwnPlugin       = "give the device plugin's DaemonSet a node affinity for " + share.EnabledLabel + " NotIn true"
)

var (
	hostToolkit  = preset{name: "host-toolkit", handOver: throughNRI, stopPlugin: stopOwnPlugin}
	gpuOperator  = preset{name: "gpu-operator", handOver: throughRuntimeClass, selectsClient: true, stopPlugin: stopOperatorsPlugin}
	openShift    = preset{name: "openshift", handOver: throughRuntimeClass, selectsClient: true, stopPlugin: stopOperatorsPlugin}
	gke          = preset{name: "gke", handOver: throughNRI, stopPlugin: "give the node pool the label gke-no-default-nvidia-gpu-device-plugin=true"}
	eks          = preset{name: "eks", handOver: throughDefaultRuntime, stopPlugin: stopOwnPlugin}
	aks          = preset{name: "aks", handOver: throughDefaultRuntime, taint: "sku", stopPlugin: stopOwnPlugin}
	talos        = preset{name: "talos", handOver: throughNRI, stopPlugin: stopOwnPlugin}
	bottlerocket = preset{name: "bottlerocket", handOver: throughNRI, stopPlugin: "set settings.kubelet-device-plugins.nvidia.enabled=false in the node's user data"}
)

// presetFor goes by whoever installs the node's toolkit: its image, the GPU Operator, or the cloud.
func presetFor(node *corev1.Node, operator *cluster.Operator) preset {
	switch info := node.Status.NodeInfo; {
	case strings.HasPrefix(info.OSImage, "Talos"):
		return talos
	case strings.HasPrefix(info.OSImage, "Bottlerocket"):
		return bottlerocket
	case node.Labels["node.openshift.io/os_id"] != "":
		return openShift
	case node.Labels["cloud.google.com/gke-nodepool"] != "":
		return gke
	case operator != nil && operator.Toolkit.On() && node.Labels[deployLabel+"container-toolkit"] != "false":
		return gpuOperator
	case node.Labels["kubernetes.azure.com/cluster"] != "":
		return aks
	case strings.Contains(info.KubeletVersion, "-eks-") && strings.HasPrefix(info.OSImage, "Amazon Linux"):
		return eks
	}
	return hostToolkit
}

// gpuLabels maps the labels that mark a node with an NVIDIA card to the start of their values.
var gpuLabels = map[string]string{
	share.EnabledLabel:                                 "true",
	"nvidia.com/gpu.present":                           "true",
	"feature.node.kubernetes.io/pci-10de.present":      "true",
	"feature.node.kubernetes.io/pci-0300_10de.present": "true",
	"feature.node.kubernetes.io/pci-0302_10de.present": "true",
	"cloud.google.com/gke-accelerator":                 "nvidia",
	"k8s.amazonaws.com/accelerator":                    "nvidia",
	"karpenter.k8s.aws/instance-gpu-manufacturer":      "nvidia",
	"kubernetes.azure.com/accelerator":                 "nvidia",
}

func hasGPU(node *corev1.Node) bool {
	for key, start := range gpuLabels {
		if strings.HasPrefix(node.Labels[key], start) {
			return true
		}
	}
	_, advertised := share.DevicePluginResource(node.Status.Capacity)
	return advertised || hasNVIDIAHandler(node)
}

func hasNVIDIAHandler(node *corev1.Node) bool {
	return slices.ContainsFunc(node.Status.RuntimeHandlers, func(h corev1.NodeRuntimeHandler) bool { return strings.HasPrefix(h.Name, "nvidia") })
}
