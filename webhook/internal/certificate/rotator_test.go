package certificate

import (
	"bytes"
	"crypto/x509"
	"testing"
	"time"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	clocktesting "k8s.io/utils/clock/testing"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/fake"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
)

const configurationName, host = "hooks", "webhook.ns.svc"

var secretKey = client.ObjectKey{Namespace: "ns", Name: "tls"}

// cluster holds two replicas, and a clock that can skip months.
type cluster struct {
	*testing.T
	client   client.Client
	clock    *clocktesting.FakePassiveClock
	replicas [2]*Rotator
}

func newCluster(t *testing.T, issue bool) *cluster {
	meta := metav1.ObjectMeta{Name: configurationName}
	c := &cluster{T: t, clock: clocktesting.NewFakePassiveClock(time.Now()), client: fake.NewClientBuilder().WithObjects(
		&admissionv1.MutatingWebhookConfiguration{ObjectMeta: meta, Webhooks: []admissionv1.MutatingWebhook{{Name: "a"}}},
		&admissionv1.ValidatingWebhookConfiguration{ObjectMeta: meta, Webhooks: []admissionv1.ValidatingWebhook{{Name: "b"}, {Name: "c"}}},
	).Build()}
	for i := range c.replicas {
		c.replicas[i] = &Rotator{Client: c.client, Clock: c.clock, Secret: secretKey, Configuration: configurationName, Host: host, Issue: issue}
	}
	return c
}

func (c *cluster) must(err error) {
	c.Helper()
	if err != nil {
		c.Fatal(err)
	}
}

func (c *cluster) bundles() (bundles [][]byte) {
	for _, configuration := range []client.Object{&admissionv1.MutatingWebhookConfiguration{}, &admissionv1.ValidatingWebhookConfiguration{}} {
		c.must(c.client.Get(c.Context(), client.ObjectKey{Name: configurationName}, configuration))
		for _, entry := range clientConfigs(configuration) {
			bundles = append(bundles, entry.CABundle)
		}
	}
	return bundles
}

// advance lets time go by in steps. After each, every ready replica must be
// trusted by an API server that is one step behind, as well as by one that is not.
func (c *cluster) advance(steps int, step time.Duration) {
	c.Helper()
	for range steps {
		c.clock.SetTime(c.clock.Now().Add(step))
		before := c.bundles()
		for _, r := range c.replicas {
			_, err := r.Reconcile(c.Context(), reconcile.Request{})
			c.must(err)
		}
		for _, bundle := range append(before, c.bundles()...) {
			roots := x509.NewCertPool()
			roots.AppendCertsFromPEM(bundle)
			for _, r := range c.replicas {
				if r.Ready(nil) == nil {
					_, err := r.served.Load().Leaf.Verify(x509.VerifyOptions{Roots: roots, DNSName: host, CurrentTime: c.clock.Now()})
					c.must(err)
				}
			}
		}
	}
}

// served returns the certificate that both replicas are ready with.
func (c *cluster) served() *x509.Certificate {
	c.Helper()
	c.must(c.replicas[0].Ready(nil))
	c.must(c.replicas[1].Ready(nil))
	leaf := c.replicas[0].served.Load().Leaf
	if !leaf.Equal(c.replicas[1].served.Load().Leaf) {
		c.Fatal("the replicas serve different certificates")
	}
	return leaf
}

func (c *cluster) store(data map[string][]byte) {
	secret := &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: secretKey.Namespace, Name: secretKey.Name}, Data: data}
	c.must(client.IgnoreNotFound(c.client.Delete(c.Context(), secret)))
	c.must(c.client.Create(c.Context(), secret))
}

func TestACertificateIsReplacedWithNoGapInTrust(t *testing.T) {
	for name, event := range map[string]func(*cluster){
		"it grows old":          func(c *cluster) { c.advance(1, lifetime*7/10) },
		"the Secret is blanked": func(c *cluster) { c.store(nil) },
		"it is for another host": func(c *cluster) {
			data, err := issue("elsewhere", c.clock.Now())
			c.must(err)
			c.store(data)
		},
	} {
		t.Run(name, func(t *testing.T) {
			c := newCluster(t, true)
			c.advance(3, time.Second)
			first := c.served()
			c.advance(2, lifetime/10)
			if !c.served().Equal(first) {
				t.Fatal("the certificate was replaced with no cause")
			}
			event(c)
			c.advance(5, switchAfter/2)
			if c.served().Equal(first) {
				t.Error("the old certificate is still served")
			}
			c.advance(2, overlap)
			if n := bytes.Count(c.bundles()[0], []byte("BEGIN")); n != 1 {
				t.Errorf("%d certificates are trusted after the overlap, want 1", n)
			}
		})
	}
}

func TestAnotherIssuersSecretIsOnlyRead(t *testing.T) {
	c := newCluster(t, false)
	if _, err := c.replicas[0].Reconcile(t.Context(), reconcile.Request{}); err == nil || c.replicas[0].Ready(nil) == nil {
		t.Fatal("a missing Secret went unnoticed")
	}
	for range 2 {
		data, err := issue(host, c.clock.Now())
		c.must(err)
		c.store(data)
		c.advance(3, switchAfter)
		c.advance(3, lifetime/4)
		want, err := load(data, host, c.clock.Now())
		c.must(err)
		if !c.served().Equal(want.Leaf) {
			t.Fatal("the issuer's certificate is not the one served")
		}
	}
}
