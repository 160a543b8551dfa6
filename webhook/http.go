package webhook

import (
	"bytes"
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
		buffered := &bufferedWriter{ResponseWriter: w}
		hook.ServeHTTP(buffered, r)

		var review struct {
			Response struct {
				Allowed bool
				Status  metav1.Status
			}
		}
		err := json.Unmarshal(buffered.body.Bytes(), &review)
		switch response := &review.Response; {
		case err != nil:
			http.Error(w, err.Error(), http.StatusInternalServerError)
		case !response.Allowed && response.Status.Reason != metav1.StatusReasonInvalid:
			http.Error(w, response.Status.Message, int(response.Status.Code))
		default:
			w.Header().Set("Content-Type", "application/json")
			_, _ = buffered.body.WriteTo(w) // If the connection is gone, the API server applies the failure policy.
		}
	})
}

// bufferedWriter holds back the body, so that the status can still be chosen.
type bufferedWriter struct {
	http.ResponseWriter
	body bytes.Buffer
}

func (w *bufferedWriter) Write(p []byte) (int, error) { return w.body.Write(p) }
