package placement

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"math/big"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"
	"sigs.k8s.io/yaml"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/e2e/internal/bookings"
	"github.com/gpuslice/gpuslice/e2e/internal/harness"
	"github.com/gpuslice/gpuslice/e2e/internal/sandbox"
)

const serviceName = "gpuslice-extender.gpuslice-system.svc"

func TestASelfRunSchedulerPlacesSharesOverMutualTLS(t *testing.T) {
	p := newPool(t, 1, t4MiB, t4MiB)
	dir := t.TempDir()
	writeCertificates(t, dir)
	address := runSelf(t, dir)

	pair := bookings.Part(500)
	pair.Cards = 2
	packed, spread := p.pod("packed", pair), p.pod("spread", bookings.Memory(4096))
	spread.Spec.SchedulerName = share.ProfileSpread
	p.place(packed, spread)
	if _, booked := p.audit(); len(booked) != 2 {
		t.Errorf("the pods hold %v, want both cards", booked)
	}

	anonymous, err := rest.HTTPClientFor(&rest.Config{TLSClientConfig: rest.TLSClientConfig{CAFile: filepath.Join(dir, "ca.crt"), ServerName: serviceName}})
	harness.Must(t, err)
	request, err := http.NewRequestWithContext(t.Context(), http.MethodPost, "https://"+address+"/bind", strings.NewReader("{}"))
	harness.Must(t, err)
	if response, err := anonymous.Do(request); err == nil {
		response.Body.Close()
		t.Errorf("a caller with no certificate got %s", response.Status)
	}

	stop(t, syscall.SIGTERM, "own-extender")
	plain := p.pod("plain", share.Share{})
	plain.Spec.SchedulerName = corev1.DefaultSchedulerName
	p.place(plain)
}

// runSelf puts the files of config/scheduler in the place of both of the cluster's schedulers, and returns the extender's address.
func runSelf(t *testing.T, dir string) string {
	others := []string{"scheduler-0", "kube-scheduler"}
	stop(t, syscall.SIGTERM, others...)
	t.Cleanup(func() {
		stop(t, syscall.SIGTERM, "own-scheduler", "own-extender")
		for _, process := range others {
			harness.Must(t, harness.Cluster.Resume(process))
		}
	})
	address, err := sandbox.FreeAddress()
	harness.Must(t, err)
	here := strings.NewReplacer(
		"/etc/gpuslice", dir, "/etc/kubernetes/gpuslice", dir, "/etc/kubernetes/scheduler.conf", harness.Cluster.Kubeconfig(),
		serviceName+":8443", address, "=:8443", "="+address,
	)
	read := func(name string) (path, text string) {
		path = filepath.Join(harness.Cluster.Checkout, "config", "scheduler", name)
		content, err := os.ReadFile(path)
		harness.Must(t, err)
		return path, here.Replace(string(content))
	}

	path, manifests := read("extender.yaml")
	harness.Exec(t, "kubectl", "apply", "--dry-run=server", "--filename", path)
	var deployment appsv1.Deployment
	harness.Must(t, yaml.Unmarshal([]byte(manifests), &deployment))
	spec := deployment.Spec.Template.Spec
	kubeconfig, err := harness.Cluster.ServiceAccountKubeconfig(context.Background(), deployment.Namespace, spec.ServiceAccountName, "")
	harness.Must(t, err)
	args := spec.Containers[0].Args
	args = append(args, "--kubeconfig="+kubeconfig, "--metrics-bind-address=0", "--health-probe-bind-address=0")

	_, configuration := read("kube-scheduler.yaml")
	path = filepath.Join(dir, "kube-scheduler.yaml")
	harness.Must(t, errors.Join(
		os.WriteFile(path, []byte(configuration), 0o600),
		harness.Cluster.StartProcess("own-extender", "gpuslice-extender", args...),
		harness.Cluster.StartProcess("own-scheduler", "kube-scheduler", "--config="+path, "--leader-elect=false", "--secure-port=0"),
	))
	return address
}

// writeCertificates writes an authority, and the extender's and the scheduler's certificates.
func writeCertificates(t *testing.T, dir string) {
	var authority *x509.Certificate
	var authorityKey *ecdsa.PrivateKey
	issue := func(name string, template *x509.Certificate) {
		key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
		harness.Must(t, err)
		template.Subject, template.SerialNumber, template.NotAfter = pkix.Name{CommonName: name}, big.NewInt(1), time.Now().Add(time.Hour)
		if template.IsCA {
			authority, authorityKey = template, key
		}
		der, err := x509.CreateCertificate(rand.Reader, template, authority, key.Public(), authorityKey)
		harness.Must(t, err)
		certPEM, certErr := cert.EncodeCertificates(&x509.Certificate{Raw: der})
		keyPEM, keyErr := keyutil.MarshalPrivateKeyToPEM(key)
		path := filepath.Join(dir, name)
		harness.Must(t, errors.Join(certErr, keyErr, cert.WriteCert(path+".crt", certPEM), keyutil.WriteKey(path+".key", keyPEM)))
	}
	issue("ca", &x509.Certificate{IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign})
	issue("tls", &x509.Certificate{DNSNames: []string{serviceName}, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth}})
	issue("scheduler", &x509.Certificate{ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}})
}
