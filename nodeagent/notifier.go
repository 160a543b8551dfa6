package nodeagent

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"strings"
	"sync"

	"github.com/go-logr/logr"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/nodeagent/internal/enforcer"
	"github.com/gpuslice/gpuslice/nodeagent/internal/podstore"
)

// notifier tells pods' owners what happened: at once in an Event, and lastingly in a pod condition.
type notifier struct {
	*cluster
	pods  *podstore.Store
	queue syncQueue
	log   logr.Logger
	// toldThrottled holds the UIDs of the pods that have the condition Throttled, which the cache may not show yet. Only sync uses it.
	toldThrottled map[string]bool

	mu sync.Mutex
	// overruns holds each pod's last memory overrun, by UID, until its condition is written.
	overruns map[string]corev1.PodCondition
}

func newNotifier(c *cluster, pods *podstore.Store, queue syncQueue, log logr.Logger) *notifier {
	return &notifier{cluster: c, pods: pods, queue: queue, log: log, toldThrottled: map[string]bool{}, overruns: map[string]corev1.PodCondition{}}
}

// report never blocks.
func (n *notifier) report(i podstore.Incident) {
	n.log.Info(i.Message, "namespace", i.Pod.Namespace, "pod", i.Pod.Name, "reason", i.Reason)
	n.recorder.Event(&corev1.ObjectReference{APIVersion: "v1", Kind: "Pod", Namespace: i.Pod.Namespace, Name: i.Pod.Name, UID: types.UID(i.Pod.UID)},
		corev1.EventTypeWarning, string(i.Reason), i.Message)
	if i.Reason == podstore.MemoryKilled || i.Reason == podstore.MemoryExceeded {
		n.mu.Lock()
		defer n.mu.Unlock()
		n.overruns[i.Pod.UID] = condition(share.ConditionMemoryExceeded, corev1.ConditionTrue, string(i.Reason), i.Message)
		n.queue.trigger()
	}
}

func condition(kind corev1.PodConditionType, status corev1.ConditionStatus, reason, message string) corev1.PodCondition {
	return corev1.PodCondition{Type: kind, Status: status, Reason: reason, Message: message, LastTransitionTime: metav1.Now()}
}

// sync writes the conditions that are due.
func (n *notifier) sync(ctx context.Context, cards enforcer.Snapshot) error {
	pods, errs := n.pods.Snapshot(), []error{n.syncOverruns(ctx)}
	for _, pod := range pods.List() {
		if !cards.Settled || !pods.Synced() || pod.Ended {
			continue
		}
		errs = append(errs, n.syncWarning(ctx, pod.Pod, weakEnforcement, cards.Weaknesses(pod.Pod)), n.syncThrottled(ctx, pod.Pod, cards))
		errs = append(errs, n.syncResize(ctx, pod.Pod, cards))
		if lost, known := cards.LostCards(pod); known {
			errs = append(errs, n.syncWarning(ctx, pod.Pod, cardLost, lost))
		}
	}
	maps.DeleteFunc(n.toldThrottled, func(uid string, _ bool) bool { return pods.Pod(uid) == nil })
	return errors.Join(errs...)
}

// syncOverruns forgets an overrun once it is written or its pod is gone, unless a later one has replaced it.
func (n *notifier) syncOverruns(ctx context.Context) error {
	n.mu.Lock()
	due := maps.Clone(n.overruns)
	n.mu.Unlock()
	var errs []error
	for uid, overrun := range due {
		if pod := n.pods.Snapshot().Pod(uid); pod != nil {
			if err := n.setCondition(ctx, pod, overrun); err != nil {
				errs = append(errs, err)
				delete(due, uid)
			}
		}
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	maps.DeleteFunc(n.overruns, func(uid string, overrun corev1.PodCondition) bool { return due[uid] == overrun })
	return errors.Join(errs...)
}

// warning is a pod condition that is true while something is wrong.
type warning struct {
	kind   corev1.PodConditionType
	reason podstore.Reason
	// These are written when all is well again.
	clearedReason, clearedMessage string
	// once keeps the first message for good.
	once bool
}

var (
	weakEnforcement = warning{share.ConditionWeakEnforcement, podstore.WeakEnforcement, "GPUShareHeld", "The share is held as the pod asked", false}
	cardLost        = warning{share.ConditionCardLost, podstore.CardLost, "GPUCardReturned", "The pod's cards answer again", false}
)

// syncWarning writes a warning with an Event, or clears it if there is no problem, unless the pod already says so.
func (n *notifier) syncWarning(ctx context.Context, pod *podstore.Pod, w warning, problems []string) error {
	object := &corev1.Pod{}
	err := n.cache.Get(ctx, client.ObjectKey{Namespace: pod.Namespace, Name: pod.Name}, object, client.UnsafeDisableDeepCopy)
	if err != nil || string(object.UID) != pod.UID {
		return client.IgnoreNotFound(err)
	}
	next, written := condition(w.kind, corev1.ConditionTrue, string(w.reason), strings.Join(problems, "; ")), ""
	for _, c := range object.Status.Conditions {
		if c.Type == w.kind && c.Status == corev1.ConditionTrue {
			written, next.LastTransitionTime = c.Message, c.LastTransitionTime
		}
	}
	switch {
	case next.Message == written || w.once && written != "":
		return nil
	case next.Message == "":
		return n.setCondition(ctx, pod, condition(w.kind, corev1.ConditionFalse, w.clearedReason, w.clearedMessage))
	}
	if err := n.setCondition(ctx, pod, next); err != nil {
		return err
	}
	n.report(podstore.Incident{Pod: pod, Reason: w.reason, Message: next.Message})
	return nil
}

// setCondition merges conditions into a pod's status. The UID keeps them from a later pod of the same name.
func (c *cluster) setCondition(ctx context.Context, pod *podstore.Pod, conditions ...corev1.PodCondition) error {
	return c.setConditionAt(ctx, pod, "", conditions...)
}

// setConditionAt is setCondition for one resource version of the pod, or for any if that is empty.
func (c *cluster) setConditionAt(ctx context.Context, pod *podstore.Pod, version string, conditions ...corev1.PodCondition) error {
	var patch struct {
		Metadata metav1.ObjectMeta `json:"metadata"`
		Status   corev1.PodStatus  `json:"status"`
	}
	patch.Metadata.UID, patch.Metadata.ResourceVersion, patch.Status.Conditions = types.UID(pod.UID), version, conditions
	body, err := json.Marshal(patch)
	if err != nil {
		return err
	}
	object := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: pod.Namespace, Name: pod.Name}}
	if err := c.writer.Status().Patch(ctx, object, client.RawPatch(types.StrategicMergePatchType, body)); client.IgnoreNotFound(err) != nil {
		return fmt.Errorf("setting %s on pod %s/%s: %w", conditions[0].Type, pod.Namespace, pod.Name, err)
	}
	return nil
}
