package node

import (
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/e2e/internal/harness"
	"github.com/gpuslice/gpuslice/e2e/internal/sandbox"
)

func TestPodsThatStartInReverseOrderGetTheirOwnCardsAndLimits(t *testing.T) {
	namespace := parallel(t)
	early, late := podOn("first", namespace, "bound-first", "2Gi", "--memory", "3Gi"), podOn("second", namespace, "bound-second", "8Gi", "--memory", "3Gi")
	gate := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: "gate"}}
	early.Spec.Volumes = []corev1.Volume{{Name: "gate", VolumeSource: corev1.VolumeSource{
		ConfigMap: &corev1.ConfigMapVolumeSource{LocalObjectReference: corev1.LocalObjectReference{Name: gate.Name}},
	}}}
	early.Spec.Containers[0].VolumeMounts = []corev1.VolumeMount{{Name: "gate", MountPath: "/gate"}}
	create(t, early)
	harness.AwaitPod(t, early, "bound", harness.Bound)
	create(t, late)
	harness.ExpectCards(t, late, "main", uuid("second"))
	create(t, gate)
	harness.ExpectCards(t, early, "main", uuid("first"))

	awaitCondition(t, early, share.ConditionMemoryExceeded, "the limit is 2048 MiB on card "+uuid("first"))
	awaitMetric(t, late, "gpuslice_container_memory_limit_bytes", 8192*share.MiB)
	awaitMetric(t, late, "gpuslice_container_card_equivalents", 8192.0/14910)
	harness.AwaitProcess(t, late, holding(3072))
}

func TestTheDriversReserveIsNotOffered(t *testing.T) {
	namespace := parallel(t)
	one, other := podOn("halves", namespace, "one-half", "7680Mi", "--memory", "7680Mi"), podOn("halves", namespace, "other-half", "7680Mi")
	create(t, one)
	harness.AwaitProcess(t, one, holding(7680))
	create(t, other)
	harness.AwaitPod(t, other, "refused for want of memory", func(p *corev1.Pod) bool {
		return strings.Contains(harness.Condition(p, corev1.PodScheduled).Message, "7230")
	})
}

func TestTheAgentHasTheLastWord(t *testing.T) {
	namespace := parallel(t)
	resident := podOn("forged", namespace, "resident", "10Gi", "--memory", "1Gi")
	create(t, resident)
	harness.AwaitProcess(t, resident, holding(1024))

	for why, pod := range map[string]*corev1.Pod{
		"gave it no card":                    forged(t, "", "unallocated", 1024, nil),
		"other pods hold 10240 of 14910 MiB": forged(t, "forged", "overbooked", 8192, nil),
	} {
		awaitEvent(t, pod, "GPUShareRefused", why)
		harness.AwaitPod(t, pod, "refused", func(p *corev1.Pod) bool {
			statuses := p.Status.ContainerStatuses
			return len(statuses) > 0 && statuses[0].State.Waiting != nil && strings.Contains(statuses[0].State.Waiting.Message, why)
		})
	}
}

func TestANodeWhoseCardsTheDRADriverOffersOffersNothing(t *testing.T) {
	r := newRig(t, "claimed", t4s(1))
	slice := sandbox.DRASlice(r.name)
	create(t, slice)
	awaitGPUNode(t, r.name, readiness, "RivalDRADriver", slice.Name)
	harness.Must(t, harness.Cluster.Client.Delete(t.Context(), slice))
	awaitGPUNode(t, r.name, readiness, "CardsOffered")
}

// useEnv hands a pod a card as the webhook would with the Env hand-over.
func useEnv(model string) func(*corev1.Pod) {
	return func(pod *corev1.Pod) {
		pod.Spec.RuntimeClassName = new("nvidia")
		pod.Spec.Containers[0].Env = []corev1.EnvVar{{Name: "NVIDIA_VISIBLE_DEVICES", Value: share.DeviceNamesQualified.List([]share.Grant{{UUID: uuid(model)}})}}
	}
}
