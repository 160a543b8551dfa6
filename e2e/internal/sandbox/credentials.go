package sandbox

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"

	authenticationv1 "k8s.io/api/authentication/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	"k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"

	"github.com/gpuslice/gpuslice/e2e/internal/isolate"
)

// writeCredentials writes the API server's keys, and a kubeconfig for each of its fixed clients.
func (s *Sandbox) writeCredentials() error {
	chain, key, err := cert.GenerateSelfSignedCertKey("127.0.0.1",
		[]net.IP{net.ParseIP(isolate.APIServerIP), net.ParseIP(isolate.NodeIP)},
		[]string{"kubernetes.default.svc", "kubernetes.default.svc.cluster.local"})
	if err != nil {
		return err
	}
	signingKey, err := keyutil.MakeEllipticPrivateKeyPEM()
	if err != nil {
		return err
	}
	err = errors.Join(
		os.WriteFile(s.file("apiserver.crt"), chain, 0o600),
		os.WriteFile(s.file("apiserver.key"), key, 0o600),
		os.WriteFile(s.file("serviceaccount.key"), signingKey, 0o600),
	)
	if err != nil {
		return err
	}

	var tokens strings.Builder
	for _, user := range []struct{ file, name, group string }{
		{"admin", "admin", "system:masters"},
		{"kubelet", "system:node:" + NodeName, "system:nodes"},
	} {
		token := rand.Text()
		fmt.Fprintf(&tokens, "%s,%s,%s,%s\n", token, user.name, user.file, user.group)
		if _, err := s.writeKubeconfig(user.file, token); err != nil {
			return err
		}
	}
	return os.WriteFile(s.file("tokens.csv"), []byte(tokens.String()), 0o600)
}

func (s *Sandbox) writeKubeconfig(name, token string) (string, error) {
	path := s.file(name + ".kubeconfig")
	return path, clientcmd.WriteToFile(clientcmdapi.Config{
		Clusters:       map[string]*clientcmdapi.Cluster{"sandbox": {Server: s.Server, CertificateAuthority: s.file("apiserver.crt")}},
		AuthInfos:      map[string]*clientcmdapi.AuthInfo{name: {Token: token}},
		Contexts:       map[string]*clientcmdapi.Context{"sandbox": {Cluster: "sandbox", AuthInfo: name}},
		CurrentContext: "sandbox",
	}, path)
}

// ServiceAccountKubeconfig writes a kubeconfig that acts as a ServiceAccount.
// With a node, the token names that node, as the token of a pod there would.
func (s *Sandbox) ServiceAccountKubeconfig(ctx context.Context, namespace, name, node string) (string, error) {
	request := &authenticationv1.TokenRequest{Spec: authenticationv1.TokenRequestSpec{ExpirationSeconds: new(int64(7 * 24 * 3600))}}
	if node != "" {
		request.Spec.BoundObjectRef = &authenticationv1.BoundObjectReference{APIVersion: "v1", Kind: "Node", Name: node}
	}
	request, err := s.Clientset.CoreV1().ServiceAccounts(namespace).CreateToken(ctx, name, request, metav1.CreateOptions{})
	if err != nil {
		return "", err
	}
	return s.writeKubeconfig(namespace+"."+name, request.Status.Token)
}
