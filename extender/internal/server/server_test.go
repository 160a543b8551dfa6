package server

import (
	"context"
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	extenderv1 "k8s.io/kube-scheduler/extender/v1"
	"k8s.io/utils/clock"

	"github.com/gpuslice/gpuslice/extender/internal/commit"
	"github.com/gpuslice/gpuslice/extender/internal/ledger"
	"github.com/gpuslice/gpuslice/extender/internal/pack"
	"github.com/gpuslice/gpuslice/extender/internal/queue"
	"github.com/gpuslice/gpuslice/extender/internal/watch"
)

// newTestServer returns a server that counts as synced, and whose API server has no object and stores any.
func newTestServer(t testing.TB) (Server, *ledger.Ledger) {
	api := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		switch {
		case r.Method != http.MethodGet:
			_, _ = io.Copy(w, r.Body)
		case strings.HasSuffix(r.URL.Path, "/pods"):
			_, _ = io.WriteString(w, "{}")
		case strings.HasSuffix(r.URL.Path, "/leases/kept"):
			_, _ = io.WriteString(w, `{"metadata":{"name":"kept","annotations":{"gpuslice.dev/bindings-in-flight":"{}"}}}`)
		default:
			http.NotFound(w, r)
		}
	}))
	t.Cleanup(api.Close)
	l, client := ledger.New(), kubernetes.NewForConfigOrDie(&rest.Config{Host: api.URL, ContentConfig: rest.ContentConfig{ContentType: "application/json"}})
	q, err := queue.New(l, clock.RealClock{}, queue.Options{Strategy: pack.Pack})
	if err != nil {
		t.Fatal(err)
	}
	return Server{Ledger: l, Queue: q, Committer: commit.New(client, l, q, nil, types.NamespacedName{Namespace: "system", Name: "kept"}, "test")}, l
}

func newTestHandler(t testing.TB) http.Handler {
	s, _ := newTestServer(t)
	return s.HTTP().Handler
}

func post(ctx context.Context, handler http.Handler, verb, body string) *httptest.ResponseRecorder {
	answer := httptest.NewRecorder()
	handler.ServeHTTP(answer, httptest.NewRequestWithContext(ctx, http.MethodPost, "/"+verb, strings.NewReader(body)))
	return answer
}

func TestAMalformedRequestIsToldWhatIsWrong(t *testing.T) {
	handler := newTestHandler(t)
	for name, tc := range map[string]struct {
		verb, body string
		wantStatus int
		want       string
	}{
		"not JSON":          {"filter", "<xml/>", http.StatusBadRequest, "not the JSON"},
		"empty":             {"bind", "", http.StatusBadRequest, "not the JSON"},
		"a wrong type":      {"prioritize", `{"NodeNames":7}`, http.StatusBadRequest, "not the JSON"},
		"no pod":            {"filter", `null`, http.StatusBadRequest, "no Pod"},
		"a bound pod":       {"preempt", `{"Pod":{"spec":{"nodeName":"n"}}}`, http.StatusBadRequest, "already bound"},
		"whole nodes":       {"filter", `{"Pod":{},"Nodes":{}}`, http.StatusOK, "nodeCacheCapable"},
		"no names to score": {"prioritize", `{"Pod":{}}`, http.StatusBadRequest, "nodeCacheCapable"},
		"whole victims":     {"preempt", `{"Pod":{},"NodeNameToVictims":{}}`, http.StatusBadRequest, "nodeCacheCapable"},
		"null victims":      {"preempt", `{"Pod":{},"NodeNameToMetaVictims":{"a":null,"b":{"Pods":[null]}}}`, http.StatusOK, "NodeNameToMetaVictims"},
		"no UID":            {"bind", `{"PodNamespace":"a","PodName":"b","Node":"c"}`, http.StatusBadRequest, "PodUID"},
		"an unknown pod":    {"bind", `{"PodNamespace":"a","PodName":"b","PodUID":"u","Node":"c"}`, http.StatusOK, "reading the pod"},
		"too large":         {"filter", strings.Repeat(" ", maxRequestBytes+1), http.StatusRequestEntityTooLarge, "at most"},
	} {
		t.Run(name, func(t *testing.T) {
			answer := post(t.Context(), handler, tc.verb, tc.body)
			if answer.Code != tc.wantStatus || !strings.Contains(answer.Body.String(), tc.want) {
				t.Errorf("got %d %q, want %d and %q", answer.Code, answer.Body, tc.wantStatus, tc.want)
			}
		})
	}
}

func FuzzNoRequestCrashesAVerb(f *testing.F) {
	f.Add(`{"Pod":{"metadata":{"uid":"u","resourceVersion":"1"},"spec":{"containers":[{"resources":{"requests":{"cpu":"1"}}}]}},"NodeNames":["a","\u00e9"]}`)
	f.Add(`{"Pod":{"spec":{"affinity":{"nodeAffinity":{}}}},"NodeNameToMetaVictims":{"a":{"Pods":[{"UID":"v"}]}}}`)
	handler := newTestHandler(f)
	f.Fuzz(func(t *testing.T, body string) {
		for _, verb := range []string{"filter", "prioritize", "preempt"} {
			if answer := post(t.Context(), handler, verb, body); answer.Code == http.StatusOK && !json.Valid(answer.Body.Bytes()) {
				t.Errorf("%s answers %q", verb, answer.Body)
			}
		}
	})
}

func TestNothingIsDecidedBeforeTheWatchesHaveListed(t *testing.T) {
	s, l := newTestServer(t)
	s.Watches = watch.Watches{watch.New(watch.Source{Resource: "pods"}, ledger.NewPod, l.Pods)}
	handler := s.HTTP().Handler
	for verb, body := range map[string]string{
		"filter":  `{"Pod":{},"NodeNames":["n"]}`,
		"preempt": `{"Pod":{}}`,
		"bind":    `{"PodNamespace":"a","PodName":"b","PodUID":"u","Node":"c"}`,
	} {
		ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		if answer := post(ctx, handler, verb, body); !strings.Contains(answer.Body.String(), "not yet listed") {
			t.Errorf("%s answers %d %q", verb, answer.Code, answer.Body)
		}
		cancel()
	}
}

func TestOnlyTheNominatedNodeIsLeftToTheSchedulersPreemption(t *testing.T) {
	const body = `{"Pod":{"metadata":{"annotations":{"gpuslice.dev/limits":"?"}},"status":{"nominatedNodeName":"a"}},"NodeNames":["a","b"]}`
	var result extenderv1.ExtenderFilterResult
	answer := post(t.Context(), newTestHandler(t), "filter", body)
	if err := json.Unmarshal(answer.Body.Bytes(), &result); err != nil {
		t.Fatal(err)
	}
	resolvable, unresolvable := result.FailedNodes, result.FailedAndUnresolvableNodes
	if len(*result.NodeNames) != 0 || len(resolvable)+len(unresolvable) != 2 || resolvable["a"] == "" || unresolvable["b"] == "" {
		t.Errorf("the answer is %s", answer.Body)
	}
}

func TestARequestsPodIsReadUnlessTheWatchHasShownThatVersion(t *testing.T) {
	s, l := newTestServer(t)
	shown := ledger.NewPod(&corev1.Pod{ObjectMeta: metav1.ObjectMeta{UID: "u", ResourceVersion: "7"}})
	l.Pods.Set(shown)
	for _, version := range []string{"6", "7", "8"} {
		pod, err := s.podToPlace(&request{Pod: []byte(`{"metadata":{"uid":"u","resourceVersion":"` + version + `"}}`)})
		if err != nil || pod.Version.String() != version || (pod == shown) != (version == "7") {
			t.Errorf("for version %s got %+v, %v", version, pod, err)
		}
	}
}

func TestTheSchedulerEvictsOnlyForAPodWithNoShare(t *testing.T) {
	const limits = `"{\"version\":1,\"containers\":[{\"name\":\"main\",\"cards\":1,\"memoryMiB\":1}]}"`
	for pod, evicts := range map[string]bool{`{}`: true, `{"metadata":{"annotations":{"gpuslice.dev/limits":` + limits + `}}}`: false} {
		answer := post(t.Context(), newTestHandler(t), "preempt", `{"Pod":`+pod+`,"NodeNameToMetaVictims":{"a":{"Pods":[{"UID":"victim"}]}}}`)
		if answer.Code != http.StatusOK || strings.Contains(answer.Body.String(), "victim") != evicts {
			t.Errorf("for the pod %s the answer is %s", pod, answer.Body)
		}
	}
}

func TestCertificatesThatCannotBeReadStopTheStart(t *testing.T) {
	path := filepath.Join(t.TempDir(), "empty.pem")
	if err := os.WriteFile(path, nil, 0o600); err != nil {
		t.Fatal(err)
	}
	_, err := Listen(t.Context(), "127.0.0.1:0", TLSFiles{Cert: path, Key: path, ClientCA: path})
	if err == nil || !strings.Contains(err.Error(), "--tls-cert-file") {
		t.Errorf("got %v", err)
	}
}
