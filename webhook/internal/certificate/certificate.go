// Package certificate gives every replica of the webhook one serving
// certificate, and keeps the API server trusting it.
//
// The certificate lives in a Secret. It is self-signed and goes straight into the
// caBundle, so there is no CA key that could leak. A rotation has three steps: add
// the new certificate to the bundle, serve it once API servers have had time to
// see that, and remove the old one much later. There is no leader election:
// replicas race, and the API server accepts one write by its resource version.
package certificate

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
)

const (
	lifetime = 365 * 24 * time.Hour
	// backdate allows for API servers whose clocks are behind.
	backdate = time.Hour
	// overlap is how long a certificate stays trusted after the next was issued.
	overlap = 10 * time.Minute
)

// issue returns the data of a Secret that holds a new self-signed certificate.
func issue(host string, now time.Time) (map[string][]byte, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	template := &x509.Certificate{
		Subject:               pkix.Name{CommonName: "gpuslice-webhook"},
		DNSNames:              []string{host},
		NotBefore:             now.Add(-backdate),
		NotAfter:              now.Add(lifetime),
		KeyUsage:              x509.KeyUsageDigitalSignature,
		ExtKeyUsage:           []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
		BasicConstraintsValid: true,
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return nil, err
	}
	keyDER, err := x509.MarshalPKCS8PrivateKey(key)
	if err != nil {
		return nil, err
	}
	return map[string][]byte{
		corev1.TLSCertKey:       pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}),
		corev1.TLSPrivateKeyKey: pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: keyDER}),
	}, nil
}

// load returns a Secret's certificate, if a client would accept it for the host now.
func load(data map[string][]byte, host string, now time.Time) (*tls.Certificate, error) {
	pair, err := tls.X509KeyPair(data[corev1.TLSCertKey], data[corev1.TLSPrivateKeyKey])
	if err != nil {
		return nil, err
	}
	roots := x509.NewCertPool()
	roots.AddCert(pair.Leaf)
	if _, err := pair.Leaf.Verify(x509.VerifyOptions{DNSName: host, Roots: roots, CurrentTime: now}); err != nil {
		return nil, err
	}
	return &pair, nil
}

// needsRenewal reports whether two thirds of a certificate's life have passed.
func needsRenewal(leaf *x509.Certificate, now time.Time) bool {
	return leaf.NotAfter.Sub(now) < leaf.NotAfter.Sub(leaf.NotBefore)/3
}

// updateBundle returns the CA bundle with latest and served in it. It drops older
// certificates once latest has been trusted long enough for every replica to serve
// it. Newer ones always stay, as this replica's cache of the Secret may be stale.
func updateBundle(bundle []byte, latest, served *x509.Certificate, trustedFor time.Duration, now time.Time) []byte {
	var kept []*x509.Certificate
	for block, rest := pem.Decode(bundle); block != nil; block, rest = pem.Decode(rest) {
		old, err := x509.ParseCertificate(block.Bytes)
		if err != nil || now.After(old.NotAfter) {
			continue
		}
		if trustedFor < overlap || old.NotBefore.After(latest.NotBefore) || old.Equal(latest) || old.Equal(served) {
			kept = append(kept, old)
		}
	}
	for _, wanted := range []*x509.Certificate{served, latest} {
		if !slices.ContainsFunc(kept, wanted.Equal) && !now.After(wanted.NotAfter) {
			kept = append(kept, wanted)
		}
	}
	var text []byte
	for _, c := range kept {
		text = append(text, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: c.Raw})...)
	}
	return text
}
