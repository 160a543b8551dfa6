package webhook

import (
	"encoding/json"
	"net/http"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// requestTimeout is the longest that an API server can be told to wait.
const requestTimeout = 30 * time.Second

// withHTTPErrors reports the faults of an admission.Webhook as HTTP errors.
//
// admission.Webhook answers a panic, an error or an unreadable request with
// "allowed: false". The API server takes that as a denial even where the failure
// policy is Ignore, so a fault here would stop pods that have no GPU. An HTTP
// error goes to the failure policy. Our own denials all have the reason Invalid.
func withHTTPErrors(hook http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		deadline, control := time.Now().Add(requestTimeout), http.NewResponseController(w)
		_, _ = control.SetReadDeadline(deadline), control.SetWriteDeadline(deadline) // Every real connection has deadlines.
		hook.ServeHTTP(faultWriter{w}, r)
	})
}

type faultWriter struct{ http.ResponseWriter }

// Write takes a whole AdmissionReview, which is how admission.Webhook writes one.
func (w faultWriter) Write(body []byte) (int, error) {
	var review struct {
		Response struct {
			Allowed bool
			Status  metav1.Status
		}
	}
	err := json.Unmarshal(body, &review)
	switch response := &review.Response; {
	case err != nil:
		http.Error(w.ResponseWriter, err.Error(), http.StatusInternalServerError)
	case !response.Allowed && response.Status.Reason != metav1.StatusReasonInvalid:
		http.Error(w.ResponseWriter, response.Status.Message, int(response.Status.Code))
	default:
		w.Header().Set("Content-Type", "application/json")
		return w.ResponseWriter.Write(body)
	}
	return len(body), nil
}
