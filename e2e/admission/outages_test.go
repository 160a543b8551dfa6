package admission

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	admissionv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/e2e/internal/harness"
	"github.com/gpuslice/gpuslice/e2e/internal/sandbox"
)

// The tests in this file stop the webhook, so they are not parallel.

var (
	configurationKey = client.ObjectKey{Name: "00-gpuslice"}
	secretKey        = client.ObjectKey{Namespace: sandbox.Namespace, Name: "gpuslice-webhook-tls"}
)

func stopWebhook(t *testing.T) {
	t.Helper()
	harness.Must(t, harness.Cluster.Stop(t.Context(), "webhook-0", syscall.SIGTERM))
	t.Cleanup(func() { startWebhook(t) })
}

// startWebhook starts the replica that the API server calls, unless it runs.
func startWebhook(t *testing.T) {
	t.Helper()
	ctx := context.WithoutCancel(t.Context())
	if pid, err := harness.Cluster.PID("webhook-0"); pid == 0 && err == nil {
		_, err = harness.Cluster.StartReplica(ctx, sandbox.Webhook, 0)
		harness.Must(t, err)
	}
	harness.Must(t, harness.Cluster.AwaitReady(ctx, sandbox.Webhook))
}

func TestWithTheWebhookDownOnlyGPUPodsWait(t *testing.T) {
	namespace := harness.Namespace(t)
	admitted := boundPod(t, namespace, "admitted")
	stopWebhook(t)

	plain := limitedPod(namespace, "plain", "cpu: 1, example.com/gpu: 1")
	plain.Annotations[share.ChangesAnnotation] = "a sidecar's size"
	plain.Annotations[share.DryRunAnnotation] = `{"version":1}`
	harness.Create(t, plain, workloads(harness.Pod(namespace, "workload", "0.25"))["Deployment"])

	harness.Create(t, workloads(harness.Pod(namespace, "unqueued", "0.25"))["Job"], queued(workloads(plain)["Job"]))
	err := harness.Cluster.Client.Create(t.Context(), queued(workloads(harness.Pod(namespace, "queued", "0.25"))["Job"]))
	expectError(t, "a Job that Kueue would not count", err, "queued-gpu-jobs-need-the-webhook.gpuslice.dev")

	pods := map[string]*corev1.Pod{}
	for _, name := range strings.Fields(`gpuslice.dev/memory gpuslice.dev/compute gpuslice.dev/cards nvidia.com/gpu nvidia.com/vgpu nvidia.com/gpumem
		nvidia.com/gpumem-percentage nvidia.com/gpucores tencent.com/vcuda-core tencent.com/vcuda-memory aliyun.com/gpu-mem`) {
		pods["resource "+name] = limitedPod(namespace, "p", name+": 1")
	}
	for _, key := range strings.Fields(`gpuslice.dev/gpu gpuslice.dev/memory gpuslice.dev/limits gpuslice.dev/allocation devices.gpuslice.dev/main
		qualified-devices.gpuslice.dev/main memory-mib.gpuslice.dev/main share.gpuslice.dev/main gpu-fraction gpu-memory nvidia.com/container.main.gpu-memory.limit`) {
		pods["annotation "+key] = harness.Pod(namespace, "p", "")
		pods["annotation "+key].Annotations[key] = "1"
	}
	pods["an init container"] = harness.Pod(namespace, "p", "")
	pods["an init container"].Spec.InitContainers = parse[[]corev1.Container]("[{name: init, image: a, resources: {limits: {gpuslice.dev/compute: 5}}}]")
	for what, pod := range pods {
		_, err := dryRun(t.Context(), pod)
		expectError(t, what, err, "gpu-pods-need-the-webhook.gpuslice.dev")
	}

	c := harness.Cluster.Client
	harness.Must(t, c.Patch(t.Context(), admitted, mergePatch(`{"metadata":{"labels":{"a":"b"}}}`)))
	expectError(t, "an edit of a record", c.Patch(t.Context(), admitted, mergePatch(`{"metadata":{"annotations":{%q:null}}}`, share.LimitsAnnotation)), "kept by gpuslice")

	expectError(t, "a resize", c.Patch(t.Context(), admitted, resizeTo("0.5", share.LimitsAnnotation)), "resizes-need-the-webhook.gpuslice.dev")

	// Only now can a policy that the webhook would refuse be stored.
	invalid := newPolicy(namespace, "invalid", "share: {default: {gpu: 90%}, max: {compute: 50}}")
	harness.Create(t, invalid)
	startWebhook(t)
	awaitStatus(t, invalid, "Ignored")
	warned, warnings := clientWithWarnings(t)
	harness.Must(t, warned.Create(t.Context(), harness.Pod(namespace, "later", "0.25")))
	expect(t, "warnings", "GPUPolicy invalid is invalid, and was ignored\n", warnings.String())
}

// during repeats check, from now until the returned function is called, which gives its first error.
func during(t *testing.T, check func(context.Context) error) (stop func() error) {
	ctx, cancel := context.WithCancel(t.Context())
	done := make(chan error, 1)
	go func() {
		done <- wait.PollUntilContextCancel(ctx, 50*time.Millisecond, true, func(context.Context) (bool, error) {
			return false, check(context.WithoutCancel(ctx))
		})
	}()
	stop = sync.OnceValue(func() error {
		cancel()
		if err := <-done; !errors.Is(err, context.Canceled) {
			return err
		}
		return nil
	})
	t.Cleanup(func() { _ = stop() })
	return stop
}

// entry returns how the API server calls the webhook.
func entry(ctx context.Context) (admissionv1.WebhookClientConfig, error) {
	var configuration admissionv1.ValidatingWebhookConfiguration
	if err := harness.Cluster.Client.Get(ctx, configurationKey, &configuration); err != nil {
		return admissionv1.WebhookClientConfig{}, err
	}
	return configuration.Webhooks[0].ClientConfig, nil
}

// handshake connects afresh, as an API server that has just started would, and returns the serial number that it is shown.
func handshake(ctx context.Context, port string) (string, error) {
	config, err := entry(ctx)
	if err != nil {
		return "", err
	}
	dialer := tls.Dialer{Config: &tls.Config{RootCAs: x509.NewCertPool(), ServerName: config.Service.Name + "." + config.Service.Namespace + ".svc"}}
	dialer.Config.RootCAs.AppendCertsFromPEM(config.CABundle)
	connection, err := dialer.DialContext(ctx, "tcp", net.JoinHostPort("127.0.0.1", port))
	if err != nil {
		return "", err
	}
	defer connection.Close()
	return connection.(*tls.Conn).ConnectionState().PeerCertificates[0].SerialNumber.String(), nil
}

func TestTwoReplicasShareOneCertificateThatRotatesWithNoFailedRequest(t *testing.T) {
	pod, c := harness.Pod(harness.Namespace(t), "p", "0.25"), harness.Cluster.Client
	errUnmutated := errors.New("a GPU pod passed unmutated")
	submit := func(ctx context.Context) error {
		admitted, err := dryRun(ctx, pod)
		if err == nil && admitted.Annotations[share.LimitsAnnotation] == "" {
			return errUnmutated
		}
		return err
	}
	secret := &corev1.Secret{}
	secret.Namespace, secret.Name = secretKey.Namespace, secretKey.Name
	blank := func() { harness.Must(t, c.Patch(t.Context(), secret, mergePatch(`{"data":null}`))) }

	// The API server calls the first replica, and the test plays one that calls the second.
	config, err := entry(t.Context())
	harness.Must(t, err)
	spare, err := sandbox.FreeAddress()
	harness.Must(t, err)
	ports := []string{fmt.Sprint(*config.Service.Port), spare[strings.LastIndex(spare, ":")+1:]}
	var serials [2]string
	handshakes := func(ctx context.Context) (got [2]string, err error) {
		for i := 0; i < len(ports) && err == nil; i++ {
			got[i], err = handshake(ctx, ports[i])
		}
		return got, err
	}

	stopWebhook(t)
	blank()
	stop := during(t, func(ctx context.Context) error {
		if err := submit(ctx); errors.Is(err, errUnmutated) {
			return err
		}
		return nil
	})
	var replicas errgroup.Group
	for i, port := range ports {
		replicas.Go(func() error {
			_, err := harness.Cluster.StartReplica(t.Context(), sandbox.Webhook, i, "--port="+port)
			return err
		})
	}
	harness.Must(t, replicas.Wait())
	t.Cleanup(func() { harness.Must(t, harness.Cluster.Stop(context.Background(), "webhook-1", syscall.SIGTERM)) })
	harness.Eventually(t, "a pod to be admitted", submit)
	harness.Must(t, stop())
	serials, err = handshakes(t.Context())
	harness.Must(t, err)
	expect(t, "the second replica's certificate", serials[0], serials[1])

	stop = during(t, func(ctx context.Context) error {
		_, err := handshakes(ctx)
		return errors.Join(err, submit(ctx))
	})
	blank()
	harness.Eventually(t, "both replicas to serve a new certificate", func(ctx context.Context) error {
		if now, err := handshakes(ctx); err != nil || now[0] == serials[0] || now[0] != now[1] {
			return errors.Join(fmt.Errorf("they serve %v", now), err)
		}
		return nil
	})
	harness.Must(t, stop())

	// A GitOps tool may put the configuration back as the chart has it.
	configuration := &admissionv1.ValidatingWebhookConfiguration{}
	configuration.Name = configurationKey.Name
	harness.Must(t, c.Patch(t.Context(), configuration, client.RawPatch(types.JSONPatchType, []byte(`[{"op":"remove","path":"/webhooks/0/clientConfig/caBundle"}]`))))
	harness.Eventually(t, "the trust to be restored", func(ctx context.Context) error {
		_, err := handshakes(ctx)
		return errors.Join(err, submit(ctx))
	})
}

func TestAnUpgradeKeepsTheCertificateAndItsTrust(t *testing.T) {
	var before, after corev1.Secret
	harness.Must(t, harness.Cluster.Client.Get(t.Context(), secretKey, &before))
	stop := during(t, func(ctx context.Context) error {
		if config, err := entry(ctx); err != nil || bytes.Contains(config.CABundle, before.Data[corev1.TLSCertKey]) {
			return err
		}
		return errors.New("the certificate is not trusted")
	})
	// With the webhook stopped, nothing would mend what the upgrade broke.
	stopWebhook(t)
	harness.Must(t, harness.Cluster.Install(t.Context(), release))
	harness.Must(t, stop())
	harness.Must(t, harness.Cluster.Client.Get(t.Context(), secretKey, &after))
	if !bytes.Equal(before.Data[corev1.TLSCertKey], after.Data[corev1.TLSCertKey]) {
		t.Error("the upgrade replaced the certificate")
	}
}
