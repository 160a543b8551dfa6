package extender

import (
	"context"
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	extenderv1 "k8s.io/kube-scheduler/extender/v1"
)

// newTestServer returns a server that counts as synced, and whose API server knows of nothing.
func newTestServer(t testing.TB) *server { return newFakeAPI(t).newExtender().server }

func post(ctx context.Context, handler http.Handler, verb, body string) *httptest.ResponseRecorder {
	answer := httptest.NewRecorder()
	handler.ServeHTTP(answer, httptest.NewRequestWithContext(ctx, http.MethodPost, "/"+verb, strings.NewReader(body)))
	return answer
}

func TestAMalformedRequestIsToldWhatIsWrong(t *testing.T) {
	handler := newTestServer(t).httpServer().Handler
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
	handler := newTestServer(f).httpServer().Handler
	f.Fuzz(func(t *testing.T, body string) {
		for _, verb := range []string{"filter", "prioritize", "preempt"} {
			if answer := post(t.Context(), handler, verb, body); answer.Code == http.StatusOK && !json.Valid(answer.Body.Bytes()) {
				t.Errorf("%s answers %q", verb, answer.Body)
			}
		}
	})
}

func TestNothingIsDecidedBeforeTheWatchesHaveListed(t *testing.T) {
	s := newTestServer(t)
	s.reflectors = s.newReflectors(nil)
	handler := s.httpServer().Handler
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
	answer := post(t.Context(), newTestServer(t).httpServer().Handler, "filter", body)
	if err := json.Unmarshal(answer.Body.Bytes(), &result); err != nil {
		t.Fatal(err)
	}
	resolvable, unresolvable := result.FailedNodes, result.FailedAndUnresolvableNodes
	if len(*result.NodeNames) != 0 || len(resolvable)+len(unresolvable) != 2 || resolvable["a"] == "" || unresolvable["b"] == "" {
		t.Errorf("the answer is %s", answer.Body)
	}
}

func TestOptionsThatCannotWorkAreRefusedByFlag(t *testing.T) {
	for want, change := range map[string]func(*Options){
		"--strategy":                      func(o *Options) { o.Strategy = "spread" },
		"--lease-name":                    func(o *Options) { o.LeaseName = "" },
		"use HOST:PORT":                   func(o *Options) { o.BindAddress = "8888" },
		"anyone on the network bind pods": func(o *Options) { o.BindAddress = ":8888" },
		"--client-ca-file go together":    func(o *Options) { o.TLS = TLSFiles{Cert: "tls.crt", Key: "tls.key"} },
	} {
		options := Options{BindAddress: "127.0.0.1:0", Namespace: "system", LeaseName: "lease", Strategy: "pack"}
		if err := options.Validate(); err != nil {
			t.Fatal(err)
		}
		change(&options)
		if err := options.Validate(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestCertificatesThatCannotBeReadStopTheStart(t *testing.T) {
	path := filepath.Join(t.TempDir(), "empty.pem")
	if err := os.WriteFile(path, nil, 0o600); err != nil {
		t.Fatal(err)
	}
	_, err := listen(t.Context(), "127.0.0.1:0", TLSFiles{Cert: path, Key: path, ClientCA: path})
	if err == nil || !strings.Contains(err.Error(), "--tls-cert-file") {
		t.Errorf("got %v", err)
	}
}
