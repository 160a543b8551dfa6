package sandbox

import (
	"context"
	"errors"
	"net/url"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuslice/gpuslice/e2e/internal/isolate"
)

func (s *Sandbox) startControlPlane(ctx context.Context, apiServerArgs []string) error {
	etcd, err := loopbackURL("http")
	if err != nil {
		return err
	}
	err = s.StartProcess("etcd", "etcd", "--data-dir="+s.file("etcd"), "--unsafe-no-fsync", "--log-level=warn",
		"--listen-client-urls="+etcd, "--advertise-client-urls="+etcd, "--listen-peer-urls=http://127.0.0.1:0")
	if err != nil {
		return err
	}
	args, err := s.apiServerArgs(etcd)
	if err != nil {
		return err
	}
	if err := s.StartProcess("kube-apiserver", "kube-apiserver", append(args, apiServerArgs...)...); err != nil {
		return err
	}
	if err := s.AwaitAPIServer(ctx); err != nil {
		return err
	}

	err = errors.Join(
		s.StartProcess("kube-controller-manager", "kube-controller-manager",
			"--kubeconfig="+s.Kubeconfig(), "--leader-elect=false", "--secure-port=0",
			"--root-ca-file="+s.file("apiserver.crt"), "--kube-api-qps=200", "--kube-api-burst=400",
			// It would taint the nodes that have no kubelet, and evict their pods.
			"--controllers=*,-node-lifecycle-controller"),
		s.StartProcess("kube-scheduler", "kube-scheduler", "--kubeconfig="+s.Kubeconfig(), "--leader-elect=false", "--secure-port=0"),
	)
	if err != nil {
		return err
	}
	return s.awaitProcess(ctx, "kube-controller-manager", func(ctx context.Context) error {
		_, err := s.Clientset.CoreV1().ServiceAccounts("default").Get(ctx, "default", metav1.GetOptions{})
		return err
	})
}

func (s *Sandbox) apiServerArgs(etcd string) ([]string, error) {
	args := []string{
		"--etcd-servers=" + etcd,
		"--tls-cert-file=" + s.file("apiserver.crt"), "--tls-private-key-file=" + s.file("apiserver.key"),
		"--token-auth-file=" + s.file("tokens.csv"), "--authorization-mode=Node,RBAC",
		"--service-account-issuer=https://kubernetes.default.svc",
		"--service-account-key-file=" + s.file("serviceaccount.key"),
		"--service-account-signing-key-file=" + s.file("serviceaccount.key"),
		"--service-cluster-ip-range=" + isolate.ServiceCIDR, "--allow-privileged",
		"--enable-admission-plugins=NodeRestriction",
		// No node lifecycle controller runs to lift the taints that this would add.
		"--disable-admission-plugins=TaintNodesByCondition",
	}
	if s.Mode == WithKubelet {
		return append(args, "--secure-port=443", "--advertise-address="+isolate.NodeIP,
			"--kubelet-preferred-address-types=InternalIP",
			// Webhooks are called on their pods' addresses, as there is no kube-proxy.
			"--enable-aggregator-routing"), nil
	}
	server, err := url.Parse(s.Server)
	if err != nil {
		return nil, err
	}
	return append(args, "--secure-port="+server.Port(), "--bind-address=127.0.0.1",
		"--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"), nil
}

// AwaitAPIServer waits until the API server is ready, as after a Resume.
func (s *Sandbox) AwaitAPIServer(ctx context.Context) error {
	return s.awaitProcess(ctx, "kube-apiserver", func(ctx context.Context) error {
		return s.Clientset.Discovery().RESTClient().Get().AbsPath("/readyz").Do(ctx).Error()
	})
}
