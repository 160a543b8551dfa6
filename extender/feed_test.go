package extender

import (
	"context"
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/gpuslice/gpuslice/extender/internal/ledger"
)

// The sandbox's API server streams its lists, so this path needs a stand-in.
func TestAServerThatCannotStreamListsIsReadPageByPage(t *testing.T) {
	api := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		query := r.URL.Query()
		if query.Has("watch") || query.Has("resourceVersion") || !query.Has("limit") || query.Get("fieldSelector") == "" {
			http.Error(w, "only paged lists are served", http.StatusUnprocessableEntity)
			return
		}
		page := corev1.PodList{ListMeta: metav1.ListMeta{ResourceVersion: "7"}, Items: make([]corev1.Pod, 1)}
		page.APIVersion, page.Kind = "v1", "PodList"
		if page.Items[0].Name = query.Get("continue"); !query.Has("continue") {
			page.Items[0].Name, page.Continue = "first", "second"
		}
		w.Header().Set("Content-Type", "application/json")
		if err := json.NewEncoder(w).Encode(page); err != nil {
			t.Error(err)
		}
	}))
	defer api.Close()

	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	var got []string
	f := &feed[*corev1.Pod, string]{
		client:   kubernetes.NewForConfigOrDie(&rest.Config{Host: api.URL}).CoreV1().RESTClient(),
		resource: "pods", selector: fields.ParseSelectorOrDie(livePods), kind: &corev1.Pod{},
		digest: (*corev1.Pod).GetName,
		replace: func(names []string, version ledger.Version) {
			names = append(names, version.String())
			got = names
			cancel()
		},
	}
	f.run(ctx)
	if diff := cmp.Diff([]string{"first", "second", "7"}, got); diff != "" || f.synced() != nil {
		t.Errorf("synced gives %v; the names and the version (-want +got):\n%s", f.synced(), diff)
	}
}
