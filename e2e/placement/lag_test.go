package placement

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/e2e/internal/bookings"
	"github.com/gpuslice/gpuslice/e2e/internal/harness"
)

// In these tests the test itself is the scheduler, and a relay between an
// extender and the API server decides what arrives when.

type relay struct {
	extender bookings.Extender
	proxy    *httputil.ReverseProxy
	// watch is locked while the pod watch lags.
	watch sync.Mutex
	// While swallow is set, a Binding is answered with a timeout and put in swallowed.
	swallow   atomic.Bool
	swallowed chan *http.Request
	// While deaf is set, no pod can be patched.
	deaf atomic.Bool
}

func newRelay(t *testing.T, replica int) *relay {
	target, err := url.Parse(harness.Cluster.Config.Host)
	harness.Must(t, err)
	r := &relay{proxy: httputil.NewSingleHostReverseProxy(target), swallowed: make(chan *http.Request, 1)}
	r.proxy.Transport, err = rest.TransportFor(harness.Cluster.Config)
	harness.Must(t, err)
	r.proxy.FlushInterval = -1
	r.proxy.ModifyResponse = func(response *http.Response) error {
		if at := response.Request.URL; at.Path == "/api/v1/pods" && at.Query().Has("watch") {
			response.Body = gatedBody{response.Body, &r.watch}
		}
		return nil
	}
	server := httptest.NewServer(r)
	t.Cleanup(server.Close)

	kubeconfig := filepath.Join(t.TempDir(), "kubeconfig")
	const format = `{clusters: [{name: relay, cluster: {server: %q}}], contexts: [{name: relay, context: {cluster: relay}}], current-context: relay}`
	harness.Must(t, os.WriteFile(kubeconfig, fmt.Appendf([]byte("---\n"), format, server.URL), 0o600))
	r.extender = bookings.Extender(standby(t, replica, "--kubeconfig="+kubeconfig).ExtenderURL)
	return r
}

func (r *relay) ServeHTTP(w http.ResponseWriter, request *http.Request) {
	switch {
	case strings.HasSuffix(request.URL.Path, "/binding") && r.swallow.CompareAndSwap(true, false):
		body, _ := io.ReadAll(request.Body)
		late := request.Clone(context.Background())
		late.Body = io.NopCloser(bytes.NewReader(body))
		r.deaf.Store(true)
		r.swallowed <- late
		http.Error(w, "no answer in time", http.StatusGatewayTimeout)
	case request.Method == http.MethodPatch && r.deaf.Load():
		http.Error(w, "no answer in time", http.StatusGatewayTimeout)
	default:
		r.proxy.ServeHTTP(w, request)
	}
}

// lose has the extender bind a pod, and keeps back the Binding and all that would settle it.
func (r *relay) lose(t *testing.T, pod *corev1.Pod, node string) {
	t.Helper()
	r.swallow.Store(true)
	if err := r.extender.Bind(t.Context(), pod, node); err == nil || len(r.swallowed) == 0 {
		t.Fatalf("binding through a relay that answers with a timeout gave %v", err)
	}
}

// deliver sends the lost Binding on, and returns the API server's status.
func (r *relay) deliver() int {
	answer := httptest.NewRecorder()
	r.proxy.ServeHTTP(answer, <-r.swallowed)
	return answer.Code
}

type gatedBody struct {
	io.ReadCloser
	gate *sync.Mutex
}

func (b gatedBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	b.gate.Lock()
	defer b.gate.Unlock()
	return n, err
}

// manual creates a pod that no scheduler takes.
func (p *pool) manual(name string, s share.Share) *corev1.Pod {
	pod := p.pod(name, s)
	pod.Spec.SchedulerName = "manual"
	harness.Create(p.t, pod)
	return pod
}

func TestALaggingWatchOverbooksNothing(t *testing.T) {
	p := fullNodes(t, 1)
	node, r := p.nodes[0].Name, newRelay(t, 1)
	harness.Must(t, r.extender.Bind(t.Context(), p.manual("half-0", bookings.Part(500)), node))

	r.watch.Lock()
	defer r.watch.Unlock()
	var binds sync.WaitGroup
	for i := range 16 {
		pod := p.manual(fmt.Sprint("half-", i+1), bookings.Part(500))
		binds.Go(func() {
			if err := r.extender.Bind(t.Context(), pod, node); err != nil && !strings.Contains(err.Error(), "no longer fits") {
				t.Error(err)
			}
		})
	}
	binds.Wait()
	if bound := p.bound(); bound != 16 {
		t.Errorf("%d of 17 halves are bound to 8 cards", bound)
	}
}

func TestABindingThatTimesOutKeepsItsCardUntilItIsSettled(t *testing.T) {
	p := newPool(t, 2, t4MiB)
	r := newRelay(t, 1)
	lands, lapses, rival := p.manual("lands", bookings.Part(1000)), p.manual("lapses", bookings.Part(1000)), p.manual("rival", bookings.Part(1000))
	refuseRival := func(node string) {
		t.Helper()
		if err := r.extender.Bind(t.Context(), rival, node); err == nil || !strings.Contains(err.Error(), "no longer fits") {
			t.Fatalf("binding to a card with a Binding in flight gave %v", err)
		}
	}

	r.lose(t, lands, p.nodes[0].Name)
	refuseRival(p.nodes[0].Name)
	if status := r.deliver(); status != http.StatusCreated {
		t.Errorf("the late Binding got status %d", status)
	}
	refuseRival(p.nodes[0].Name)

	r.lose(t, lapses, p.nodes[1].Name)
	refuseRival(p.nodes[1].Name)
	r.deaf.Store(false)
	harness.Eventually(t, "the card to be freed", func(ctx context.Context) error { return r.extender.Bind(ctx, rival, p.nodes[1].Name) })
	if status := r.deliver(); status != http.StatusConflict {
		t.Errorf("the Binding that was settled got status %d", status)
	}
	p.audit()
}

func TestADeposedExtendersLateBindingIsRefused(t *testing.T) {
	p := newPool(t, 1, t4MiB)
	node, deposed, successor := p.nodes[0].Name, newRelay(t, 1), bookings.Extender(standby(t, 2).ExtenderURL)
	deposed.lose(t, p.manual("late", bookings.Part(500)), node)

	deposed.watch.Lock()
	defer deposed.watch.Unlock()
	whole := p.manual("whole", bookings.Part(1000))
	harness.Eventually(t, "the successor to settle the Binding", func(ctx context.Context) error { return successor.Bind(ctx, whole, node) })
	if status := deposed.deliver(); status != http.StatusConflict {
		t.Errorf("the late Binding got status %d", status)
	}
	// By its own ledger, half of the card is still free. If it knows already that it is deposed, it sits out its backoff.
	later := p.manual("later", bookings.Part(500))
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Second)
	defer cancel()
	err := deposed.extender.Bind(ctx, later, node)
	if err == nil || ctx.Err() == nil && !strings.Contains(err.Error(), "another extender has taken over") {
		t.Errorf("the deposed extender's next bind gave %v", err)
	}
	p.audit()
}
