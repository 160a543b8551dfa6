package extender

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/extender/internal/ledger"
)

func TestAQuotasSeriesComeAndGoWithIt(t *testing.T) {
	s, registry := newTestServer(t), prometheus.NewRegistry()
	registry.MustRegister(s.metrics)
	scrape := func() string {
		response := httptest.NewRecorder()
		promhttp.HandlerFor(registry, promhttp.HandlerOpts{}).ServeHTTP(response, httptest.NewRequestWithContext(t.Context(), http.MethodGet, "/", nil))
		return response.Body.String()
	}
	limits, err := share.Limits{Containers: []share.ContainerLimits{{Name: "main", Share: share.Share{Cards: 1, MemoryMiB: 1000}}}}.Encode()
	if err != nil {
		t.Fatal(err)
	}
	s.allocator.SetPod(ledger.NewPod(&corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: "team", UID: "waiting", Annotations: map[string]string{share.LimitsAnnotation: limits}},
		Status:     corev1.PodStatus{Conditions: []corev1.PodCondition{{Type: corev1.PodScheduled, Reason: corev1.PodReasonSchedulerError}}},
	}))
	quota := ledger.NewQuota(&v1alpha1.GPUQuota{
		ObjectMeta: metav1.ObjectMeta{Namespace: "team", Name: "q"},
		Spec:       v1alpha1.CardAmounts{Cards: "0", Models: []v1alpha1.ModelAmount{{Model: "T4", Cards: "2.5"}}},
	})
	s.ledger.SetQuota(quota)
	for _, want := range []string{
		`limit_cards{model="T4",namespace="team",quota="q"} 2.5`, `used_cards{model="",namespace="team",quota="q"} 0`, `waiting_pods{namespace="team",quota="q"} 1`,
	} {
		if text := scrape(); !strings.Contains(text, "gpuslice_extender_quota_"+want) {
			t.Errorf("%s is not in:\n%s", want, text)
		}
	}
	if s.ledger.DeleteQuota(quota); strings.Contains(scrape(), "_quota_") {
		t.Error("a deleted quota leaves series")
	}
}
