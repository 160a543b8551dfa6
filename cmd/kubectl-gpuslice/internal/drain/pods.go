package drain

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuslice/gpuslice/cmd/kubectl-gpuslice/internal/cluster"
)

// Options are the flags of kubectl drain that choose pods.
type Options struct{ Force, DeleteEmptyDirData, IgnoreDaemonSets bool }

// Select returns the pods that must leave a card. As with kubectl, if one of them
// would lose something that the options don't give up, none is to be evicted.
//
// A DaemonSet's pod is evicted like any other, since its replacement can get another of the node's cards.
func (o Options) Select(pods []corev1.Pod, uuid string) (leaving, ignored []*corev1.Pod, err error) {
	var unmanaged, withData []*corev1.Pod
	for i := range pods {
		pod := &pods[i]
		if _, booked := cluster.Allocation(pod).Booked(&pod.Spec)[uuid]; !booked || cluster.Ended(pod) {
			continue
		}
		controller := metav1.GetControllerOf(pod)
		if o.IgnoreDaemonSets && controller != nil && controller.Kind == "DaemonSet" {
			ignored = append(ignored, pod)
			continue
		}
		if leaving = append(leaving, pod); pod.DeletionTimestamp != nil {
			continue
		}
		if controller == nil && !o.Force {
			unmanaged = append(unmanaged, pod)
		}
		if !o.DeleteEmptyDirData && slices.ContainsFunc(pod.Spec.Volumes, func(v corev1.Volume) bool { return v.EmptyDir != nil }) {
			withData = append(withData, pod)
		}
	}
	if len(unmanaged) > 0 {
		err = fmt.Errorf("no controller would replace %s: use --force to evict them all the same", Names(unmanaged))
	}
	if len(withData) > 0 {
		err = errors.Join(err, fmt.Errorf("the emptyDir volumes of %s would be lost: use --delete-emptydir-data to evict them all the same", Names(withData)))
	}
	if err != nil {
		return nil, nil, err
	}
	return leaving, ignored, nil
}

// Names lists pods for people.
func Names(pods []*corev1.Pod) string {
	names := make([]string, len(pods))
	for i, pod := range pods {
		names[i] = pod.Namespace + "/" + pod.Name
	}
	return strings.Join(names, ", ")
}
