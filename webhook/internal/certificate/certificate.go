// Package certificate gives every replica of the webhook one serving
// certificate, and keeps the API server trusting it.
//
// The certificate lives in a Secret, and the webhook configurations trust it
// directly, with no CA whose key could leak. A new one is first added beside the
// old, is served only after API servers have had time to learn of it, and
// displaces the old much later. No step needs a leader: replicas race, and the
// API server's resource versions pick the winner.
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

// due reports whether two thirds of a certificate's life have passed.
func due(leaf *x509.Certificate, now time.Time) bool {
	return leaf.NotAfter.Sub(now) < leaf.NotAfter.Sub(leaf.NotBefore)/3
}

// trust returns the bundle with the wanted certificates in it. Once the latest
// has stood long enough for every replica to serve it, the older ones go.
// Newer ones always stay, as this replica's view of the Secret may be behind.
func trust(bundle []byte, latest, served *x509.Certificate, stood time.Duration, now time.Time) []byte {
	var kept []*x509.Certificate
	for block, rest := pem.Decode(bundle); block != nil; block, rest = pem.Decode(rest) {
		old, err := x509.ParseCertificate(block.Bytes)
		if err != nil || now.After(old.NotAfter) {
			continue
		}
		if stood < overlap || old.NotBefore.After(latest.NotBefore) || old.Equal(latest) || old.Equal(served) {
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
