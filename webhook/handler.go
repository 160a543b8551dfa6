package webhook

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"sync"
	"time"

	fastjson "github.com/goccy/go-json"
	"github.com/prometheus/client_golang/prometheus"
	admissionv1 "k8s.io/api/admission/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/gpuslice/gpuslice/webhook/internal/admit"
)

const (
	// requestTimeout is the longest that an API server can be told to wait.
	requestTimeout = 30 * time.Second
	// maxBodySize holds an object and its old self, each at the API server's limit of 3 MiB.
	maxBodySize     = 7 << 20
	largeObjectSize = 256 << 10
)

var errNotSynced = errors.New("the policies are not loaded yet")

// admitter answers admission requests from memory. It holds no client.
type admitter struct {
	configuration *configuration
	kinds         map[schema.GroupKind]admit.Kind
	policies      *policyStore
	durations     *prometheus.HistogramVec
	// large lets one large object in at a time, as each takes many times its size in memory.
	large sync.Mutex
	// ballast is never touched, so it is never resident. It counts as live, which
	// spaces collections hundreds of requests apart; they are what sets the 99th
	// percentile. A higher GOGC would also multiply the peak of a large object.
	ballast []byte
}

func newAdmitter(c *configuration) *admitter {
	return &admitter{
		configuration: c,
		ballast:       make([]byte, 48<<20),
		kinds:         c.kinds(),
		policies:      newPolicyStore(c.defaults()),
		durations: prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name:    "gpuslice_admission_duration_seconds",
			Help:    "Time taken to decide on an object, by entry, kind and result.",
			Buckets: prometheus.ExponentialBuckets(0.0001, 4, 8),
		}, []string{"entry", "kind", "result"}),
	}
}

// routes returns the handler of each path.
func (a *admitter) routes() map[string]http.Handler {
	return map[string]http.Handler{
		"/mutate":   a.route("mutate", admit.Kind.Mutate),
		"/validate": a.route("validate", admit.Kind.Validate),
	}
}

type step func(admit.Kind, admit.Request) (admit.Verdict, error)

// route answers with an HTTP error where it cannot decide. Unlike a refusal,
// that leaves the outcome to the entry's failure policy, so a fault here never
// stops a pod that has no GPU. net/http does the same for a panic.
func (a *admitter) route(entry string, decide step) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !a.policies.synced() {
			http.Error(w, errNotSynced.Error(), http.StatusServiceUnavailable)
			return
		}
		review, err := readReview(w, r)
		if err == nil {
			review.Response, err = a.answer(review.Request, entry, decide)
		}
		if err != nil {
			log.Log.Error(err, "Could not read an admission request", "entry", entry)
			status := http.StatusBadRequest
			if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge {
				status = http.StatusRequestEntityTooLarge
			}
			http.Error(w, err.Error(), status)
			return
		}
		review.Request = nil
		w.Header().Set("Content-Type", "application/json")
		if err := json.NewEncoder(w).Encode(review); err != nil {
			log.Log.Error(err, "Could not send an answer", "entry", entry)
		}
	})
}

// readReview scans the body once, where controller-runtime's handler does so four times.
func readReview(w http.ResponseWriter, r *http.Request) (*admissionv1.AdmissionReview, error) {
	deadline, control := time.Now().Add(requestTimeout), http.NewResponseController(w)
	_, _ = control.SetReadDeadline(deadline), control.SetWriteDeadline(deadline) // Every real connection has deadlines.
	var body bytes.Buffer
	body.Grow(int(min(max(r.ContentLength, 0), 64<<10)) + bytes.MinRead)
	if _, err := body.ReadFrom(http.MaxBytesReader(w, r.Body, maxBodySize)); err != nil {
		return nil, fmt.Errorf("reading a body of at most %d MiB: %w", maxBodySize>>20, err)
	}
	var review admissionv1.AdmissionReview
	if err := fastjson.Unmarshal(body.Bytes(), &review); err != nil {
		return nil, fmt.Errorf("the body is no AdmissionReview in JSON: %w", err)
	}
	if review.Request == nil {
		return nil, errors.New("the AdmissionReview has no request")
	}
	return &review, nil
}

func (a *admitter) answer(request *admissionv1.AdmissionRequest, entry string, decide step) (*admissionv1.AdmissionResponse, error) {
	response := &admissionv1.AdmissionResponse{UID: request.UID, Allowed: true}
	name := schema.GroupKind{Group: request.Kind.Group, Kind: request.Kind.Kind}
	kind, known := a.kinds[name]
	writes := request.Operation == admissionv1.Create || request.Operation == admissionv1.Update
	if !known || !writes || slices.Contains(a.configuration.ExcludedNamespaces, request.Namespace) {
		return response, nil
	}
	start, result := time.Now(), "allowed"
	if len(request.Object.Raw) > largeObjectSize {
		a.large.Lock()
		defer a.large.Unlock()
	}
	verdict, err := decide(kind, admit.Request{
		Object:      request.Object.Raw,
		OldObject:   request.OldObject.Raw,
		Subresource: request.SubResource,
		Policies:    a.policies.in(request.Namespace),
		HandOver:    a.configuration.HandOver,
	})
	response.Warnings = verdict.Warnings
	switch {
	case err != nil:
		result, err = "error", fmt.Errorf("%s %s/%s: %w", name.Kind, request.Namespace, request.Name, err)
	case len(verdict.Refusals) > 0:
		// As Invalid, kubectl shows each field on a line of its own.
		result, response.Allowed = "refused", false
		response.Result = &apierrors.NewInvalid(name, request.Name, verdict.Refusals).ErrStatus
	case len(verdict.Patch) > 0 && entry == "mutate":
		result, response.PatchType = "patched", new(admissionv1.PatchTypeJSONPatch)
		response.Patch, err = verdict.EncodePatch()
	}
	a.durations.WithLabelValues(entry, name.Kind, result).Observe(time.Since(start).Seconds())
	return response, err
}
