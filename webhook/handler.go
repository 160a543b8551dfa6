package webhook

import (
	"context"
	"net/http"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	admissionv1 "k8s.io/api/admission/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/webhook/admission"

	"github.com/gpuslice/gpuslice/webhook/internal/admit"
)

// requestTimeout is the longest that an API server can be told to wait.
const requestTimeout = 30 * time.Second

// admitter answers admission requests from memory. It holds no client.
type admitter struct {
	configuration *configuration
	kinds         map[schema.GroupKind]admit.Kind
	policies      *policyStore
	durations     *prometheus.HistogramVec
}

func newAdmitter(c *configuration) *admitter {
	return &admitter{
		configuration: c,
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

func (a *admitter) route(entry string, decide step) http.Handler {
	// It limits the body to 7 MiB, and turns a panic into an error.
	hook := &admission.Webhook{Handler: admission.HandlerFunc(func(ctx context.Context, request admission.Request) admission.Response {
		return a.handle(ctx, &request.AdmissionRequest, entry, decide)
	})}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !a.policies.synced() {
			// Unlike a refusal, this leaves the outcome to the entry's failure policy.
			http.Error(w, "the policies are not loaded yet", http.StatusServiceUnavailable)
			return
		}
		deadline, control := time.Now().Add(requestTimeout), http.NewResponseController(w)
		_, _ = control.SetReadDeadline(deadline), control.SetWriteDeadline(deadline) // Every real connection has deadlines.
		hook.ServeHTTP(w, r)
	})
}

func (a *admitter) handle(ctx context.Context, request *admissionv1.AdmissionRequest, entry string, decide step) admission.Response {
	name := schema.GroupKind{Group: request.Kind.Group, Kind: request.Kind.Kind}
	kind, known := a.kinds[name]
	writes := request.Operation == admissionv1.Create || request.Operation == admissionv1.Update
	if !known || !writes || slices.Contains(a.configuration.ExcludedNamespaces, request.Namespace) {
		return admission.Allowed("")
	}
	start := time.Now()
	verdict, err := decide(kind, admit.Request{
		Object:      request.Object.Raw,
		OldObject:   request.OldObject.Raw,
		Subresource: request.SubResource,
		Policies:    a.policies.in(request.Namespace),
		HandOver:    a.configuration.HandOver,
	})
	response, result := admission.Allowed(""), "allowed"
	switch {
	case err != nil:
		log.FromContext(ctx).Error(err, "Could not read the object")
		response, result = admission.Errored(http.StatusBadRequest, err), "error"
	case len(verdict.Refusals) > 0:
		// As Invalid, kubectl shows each field on a line of its own.
		response.Allowed, result = false, "refused"
		response.Result = &apierrors.NewInvalid(name, request.Name, verdict.Refusals).ErrStatus
	case len(verdict.Patch) > 0 && entry == "mutate":
		response.Patches, result = verdict.Patch, "patched"
	}
	response.Warnings = verdict.Warnings
	a.durations.WithLabelValues(entry, name.Kind, result).Observe(time.Since(start).Seconds())
	return response
}
