package certificate

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/http"
	"sync/atomic"
	"time"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/utils/clock"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
)

const (
	// switchAfter is how long API servers get to learn of a new certificate while the old is served.
	switchAfter = 10 * time.Second
	// readyAfter is the same for a replica that has no old one, and so nothing to lose.
	readyAfter = time.Second
	// recheck paces what depends on time alone: renewal, and the end of an overlap.
	recheck = time.Minute
)

// Names says where the certificate lives and who must trust it.
type Names struct {
	// Secret holds the certificate.
	Secret client.ObjectKey
	// Configuration is the name of both the mutating and the validating webhook configuration.
	Configuration string
	// Host is the name by which the API server calls.
	Host string
}

// Keeper is one replica's part in keeping the certificate. It reconciles the
// Secret and the two webhook configurations as one.
type Keeper struct {
	Client client.Client
	Clock  clock.PassiveClock
	Names  Names
	// Issue is false where something else, such as cert-manager, fills the Secret.
	Issue bool

	served atomic.Pointer[tls.Certificate]
	ready  atomic.Bool
	// latest is the Secret's last good certificate, and trustedSince is when
	// this replica first saw every entry trust it.
	latest       *tls.Certificate
	trustedSince time.Time
}

// GetCertificate is for tls.Config.
func (k *Keeper) GetCertificate(*tls.ClientHelloInfo) (*tls.Certificate, error) {
	if served := k.served.Load(); served != nil {
		return served, nil
	}
	return nil, errors.New("there is no certificate yet")
}

// Ready is a readiness check, which passes once the API server trusts what is served.
func (k *Keeper) Ready(*http.Request) error {
	if !k.ready.Load() {
		return errors.New("the API server does not trust the certificate yet")
	}
	return nil
}

// Expiry returns when the served certificate ends, or the zero time.
func (k *Keeper) Expiry() time.Time {
	if served := k.served.Load(); served != nil {
		return served.Leaf.NotAfter
	}
	return time.Time{}
}

// Reconcile takes the next step. It must not run concurrently with itself.
func (k *Keeper) Reconcile(ctx context.Context, _ reconcile.Request) (reconcile.Result, error) {
	// A fault in the Secret must not stop the repair of the configurations.
	secretErr := k.readSecret(ctx)
	wait, err := k.spread(ctx)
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
func (k *Keeper) readSecret(ctx context.Context) error {
	secret := &corev1.Secret{}
	err := k.Client.Get(ctx, k.Names.Secret, secret)
	if client.IgnoreNotFound(err) != nil {
		return err
	}
	missing, now := err != nil, k.Clock.Now()
	pair, unusable := load(secret.Data, k.Names.Host, now)
	if unusable == nil {
		k.adopt(pair)
	}
	switch {
	case unusable == nil && (!k.Issue || !due(pair.Leaf, now)):
		return nil
	case !k.Issue:
		return fmt.Errorf("secret %s holds no usable certificate for %s: %w", k.Names.Secret, k.Names.Host, unusable)
	}
	if secret.Data, err = issue(k.Names.Host, now); err != nil {
		return err
	}
	if missing {
		secret.Namespace, secret.Name = k.Names.Secret.Namespace, k.Names.Secret.Name
		err = k.Client.Create(ctx, secret)
	} else {
		err = k.Client.Update(ctx, secret)
	}
	if err != nil {
		return fmt.Errorf("storing a new certificate: %w", err)
	}
	// It is adopted when the watch shows it, so that latest never goes back.
	log.FromContext(ctx).Info("Issued a certificate", "secret", k.Names.Secret)
	return nil
}

func (k *Keeper) adopt(pair *tls.Certificate) {
	if k.latest == nil || !k.latest.Leaf.Equal(pair.Leaf) {
		k.latest, k.trustedSince = pair, time.Time{}
	}
	k.served.CompareAndSwap(nil, pair)
}

// spread has the latest certificate trusted, and then served. It returns when to look again.
func (k *Keeper) spread(ctx context.Context) (time.Duration, error) {
	if k.latest == nil {
		return readyAfter, nil
	}
	for _, configuration := range []client.Object{&admissionv1.MutatingWebhookConfiguration{}, &admissionv1.ValidatingWebhookConfiguration{}} {
		if err := k.writeBundles(ctx, configuration); apierrors.IsNotFound(err) {
			log.FromContext(ctx).Info("Waiting for the webhook configuration", "name", k.Names.Configuration)
			return recheck, nil
		} else if err != nil {
			return 0, fmt.Errorf("writing the caBundle of %s: %w", k.Names.Configuration, err)
		}
	}
	now := k.Clock.Now()
	if k.trustedSince.IsZero() {
		k.trustedSince = now
	}
	served := k.served.Load()
	wait := switchAfter
	if served == k.latest || now.After(served.Leaf.NotAfter) {
		wait = readyAfter
	}
	if left := wait - now.Sub(k.trustedSince); left > 0 {
		return left, nil
	}
	if k.served.Swap(k.latest) != k.latest {
		log.FromContext(ctx).Info("Serving a new certificate", "expires", k.latest.Leaf.NotAfter)
	}
	k.ready.Store(true)
	return recheck, nil
}

func (k *Keeper) writeBundles(ctx context.Context, configuration client.Object) error {
	if err := k.Client.Get(ctx, client.ObjectKey{Name: k.Names.Configuration}, configuration); err != nil {
		return err
	}
	// A patch keeps the fields that this release does not know.
	patch := client.StrategicMergeFrom(configuration.DeepCopyObject().(client.Object), client.MergeFromWithOptimisticLock{})
	now, stood := k.Clock.Now(), time.Duration(0)
	if !k.trustedSince.IsZero() {
		stood = now.Sub(k.trustedSince)
	}
	changed := false
	for _, entry := range clientConfigs(configuration) {
		bundle := trust(entry.CABundle, k.latest.Leaf, k.served.Load().Leaf, stood, now)
		changed = changed || !bytes.Equal(bundle, entry.CABundle)
		entry.CABundle = bundle
	}
	if !changed {
		return nil
	}
	return k.Client.Patch(ctx, configuration, patch)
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
