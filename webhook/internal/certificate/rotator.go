package certificate

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/http"
	"sync/atomic"
	"time"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/utils/clock"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
)

const (
	// switchAfter is how long API servers get to learn of a new certificate while the old is served.
	switchAfter = 10 * time.Second
	// readyAfter is the shorter wait of a replica that has no valid old certificate to serve meanwhile.
	readyAfter = time.Second
	// resyncPeriod is the time between reconciles, for the steps that no event triggers: renewal, and the end of an overlap.
	resyncPeriod = time.Minute
)

// Rotator runs in each replica. It issues, renews and serves the certificate, and
// reconciles the Secret and the two webhook configurations together.
type Rotator struct {
	Client client.Client
	Clock  clock.PassiveClock
	// Secret holds the certificate.
	Secret client.ObjectKey
	// Configuration is the name of both the mutating and the validating webhook configuration.
	Configuration string
	// Host is the name by which the API server calls.
	Host string
	// Issue is false where something else, such as cert-manager, fills the Secret.
	Issue bool

	served atomic.Pointer[tls.Certificate]
	ready  atomic.Bool
	// latest is the Secret's last good certificate, and trustedSince is when
	// this replica first saw it in every CA bundle.
	latest       *tls.Certificate
	trustedSince time.Time
}

// GetCertificate is for tls.Config.
func (r *Rotator) GetCertificate(*tls.ClientHelloInfo) (*tls.Certificate, error) {
	if served := r.served.Load(); served != nil {
		return served, nil
	}
	return nil, errors.New("there is no certificate yet")
}

// Ready is a readiness check, which passes once the API server trusts what is served.
func (r *Rotator) Ready(*http.Request) error {
	if !r.ready.Load() {
		return errors.New("the API server does not trust the certificate yet")
	}
	return nil
}

// Expiry returns when the served certificate ends, or the zero time.
func (r *Rotator) Expiry() time.Time {
	if served := r.served.Load(); served != nil {
		return served.Leaf.NotAfter
	}
	return time.Time{}
}

// Reconcile takes the next step. It must not run concurrently with itself.
func (r *Rotator) Reconcile(ctx context.Context, _ reconcile.Request) (reconcile.Result, error) {
	// A fault in the Secret must not stop the repair of the configurations.
	secretErr := r.readSecret(ctx)
	wait, err := r.publish(ctx)
	for _, err := range []error{err, secretErr} {
		if apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) {
			// Another replica was first, and the watch will soon show its work.
			wait = readyAfter
		} else if err != nil {
			return reconcile.Result{}, err
		}
	}
	return reconcile.Result{RequeueAfter: wait}, nil
}

// readSecret updates latest, and first issues a certificate if one is needed.
func (r *Rotator) readSecret(ctx context.Context) error {
	secret := &corev1.Secret{}
	err := r.Client.Get(ctx, r.Secret, secret)
	if client.IgnoreNotFound(err) != nil {
		return err
	}
	missing, now := err != nil, r.Clock.Now()
	pair, unusable := load(secret.Data, r.Host, now)
	if unusable == nil {
		r.setLatest(pair)
	}
	switch {
	case unusable == nil && (!r.Issue || !needsRenewal(pair.Leaf, now)):
		return nil
	case !r.Issue:
		return fmt.Errorf("secret %s holds no usable certificate for %s: %w", r.Secret, r.Host, unusable)
	}
	if secret.Data, err = issue(r.Host, now); err != nil {
		return err
	}
	if missing {
		secret.Namespace, secret.Name = r.Secret.Namespace, r.Secret.Name
		err = r.Client.Create(ctx, secret)
	} else {
		err = r.Client.Update(ctx, secret)
	}
	if err != nil {
		return fmt.Errorf("storing a new certificate: %w", err)
	}
	// latest is set only from the cache. If it were set here, a stale read could move it back.
	log.FromContext(ctx).Info("Issued a certificate", "secret", r.Secret)
	return nil
}

func (r *Rotator) setLatest(pair *tls.Certificate) {
	if r.latest == nil || !r.latest.Leaf.Equal(pair.Leaf) {
		r.latest, r.trustedSince = pair, time.Time{}
	}
	r.served.CompareAndSwap(nil, pair)
}

// publish adds the latest certificate to the CA bundles, waits, and then serves it. It returns when to requeue.
func (r *Rotator) publish(ctx context.Context) (time.Duration, error) {
	if r.latest == nil {
		return readyAfter, nil
	}
	for _, configuration := range []client.Object{&admissionv1.MutatingWebhookConfiguration{}, &admissionv1.ValidatingWebhookConfiguration{}} {
		if err := r.writeBundles(ctx, configuration); apierrors.IsNotFound(err) {
			log.FromContext(ctx).Info("Waiting for the webhook configuration", "name", r.Configuration)
			return resyncPeriod, nil
		} else if err != nil {
			return 0, fmt.Errorf("writing the caBundle of %s: %w", r.Configuration, err)
		}
	}
	now := r.Clock.Now()
	if r.trustedSince.IsZero() {
		r.trustedSince = now
	}
	served := r.served.Load()
	wait := switchAfter
	if served == r.latest || now.After(served.Leaf.NotAfter) {
		wait = readyAfter
	}
	if left := wait - now.Sub(r.trustedSince); left > 0 {
		return left, nil
	}
	if r.served.Swap(r.latest) != r.latest {
		log.FromContext(ctx).Info("Serving a new certificate", "expires", r.latest.Leaf.NotAfter)
	}
	r.ready.Store(true)
	return resyncPeriod, nil
}

func (r *Rotator) writeBundles(ctx context.Context, configuration client.Object) error {
	if err := r.Client.Get(ctx, client.ObjectKey{Name: r.Configuration}, configuration); err != nil {
		return err
	}
	before := configuration.DeepCopyObject().(client.Object)
	now, trustedFor := r.Clock.Now(), time.Duration(0)
	if !r.trustedSince.IsZero() {
		trustedFor = now.Sub(r.trustedSince)
	}
	for _, entry := range clientConfigs(configuration) {
		entry.CABundle = updateBundle(entry.CABundle, r.latest.Leaf, r.served.Load().Leaf, trustedFor, now)
	}
	if equality.Semantic.DeepEqual(before, configuration) {
		return nil
	}
	// A patch keeps the fields that this release does not know.
	return r.Client.Patch(ctx, configuration, client.StrategicMergeFrom(before, client.MergeFromWithOptimisticLock{}))
}

func clientConfigs(configuration client.Object) (entries []*admissionv1.WebhookClientConfig) {
	switch c := configuration.(type) {
	case *admissionv1.MutatingWebhookConfiguration:
		for i := range c.Webhooks {
			entries = append(entries, &c.Webhooks[i].ClientConfig)
		}
	case *admissionv1.ValidatingWebhookConfiguration:
		for i := range c.Webhooks {
			entries = append(entries, &c.Webhooks[i].ClientConfig)
		}
	}
	return entries
}
