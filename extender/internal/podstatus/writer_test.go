package podstatus

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"path"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/extender/internal/ledger"
)

func TestAPatchIsWrittenOnceAndBeforeTheGateIsLifted(t *testing.T) {
	var requests []string
	api := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		requests = append(requests, path.Base(r.URL.Path)+" "+string(body))
		if len(requests) == 1 {
			http.Error(w, "etcd is down", http.StatusInternalServerError)
			return
		}
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprintf(w, `{"metadata":{"resourceVersion":"%d"}}`, 6+len(requests))
	}))
	defer api.Close()
	w := NewWriter(kubernetes.NewForConfigOrDie(&rest.Config{Host: api.URL}).CoreV1().RESTClient())
	defer w.queue.ShutDown()

	pod := ledger.NewPod(&corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: "team", Name: "pod", UID: "uid", ResourceVersion: "7"},
		Status:     corev1.PodStatus{Conditions: []corev1.PodCondition{{Type: share.ConditionQueued, Status: corev1.ConditionTrue}}},
	})
	patch := For(pod, time.Now()).Flag(share.ConditionQueued, "", "").Flag(share.ConditionBorrowing, "", "")
	patch.Ungated = true
	// The queue asks again in each pass, until the watch shows the write.
	for range 3 {
		w.Want([]*Patch{patch})
		w.writeNext(t.Context())
	}
	const status = `status {"metadata":{"uid":"uid","resourceVersion":"7"},"status":{"conditions":[{"type":"gpuslice.dev/Queued","$patch":"delete"}]}}`
	const gate = `pod {"metadata":{"uid":"uid"},"spec":{"schedulingGates":[{"name":"gpuslice.dev/queue","$patch":"delete"}]}}`
	if diff := cmp.Diff([]string{status, status, gate}, requests); diff != "" {
		t.Errorf("requests (-want +got):\n%s", diff)
	}
}
