package doctor

import (
	"crypto/x509"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/version"
	"k8s.io/client-go/util/cert"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/cmd/kubectl-gpuslice/internal/cluster"
)

const (
	reinstall = "run `helm upgrade` on the gpuslice release, which restores it"
	wayOut    = "To admit GPU pods meanwhile, with no share and no policy: " +
		"kubectl delete mutatingwebhookconfiguration,validatingwebhookconfiguration -l app.kubernetes.io/name=gpuslice"
	// expiryNotice is how long before its end a certificate is reported.
	expiryNotice = 7 * 24 * time.Hour
)

func checkWebhook(c state, found *findings) {
	checkDeployment(c, found, "webhook", "GPU pods are refused")
	if len(c.Mutating.Items) == 0 {
		found.fault("its MutatingWebhookConfiguration is missing, so no pod gets a share", reinstall)
	}
	if len(c.Validating.Items) == 0 {
		found.fault("its ValidatingWebhookConfiguration is missing, so GPU pods can pass unchecked", reinstall)
	}
	switch {
	case c.ProbeError == nil && c.Probe.Annotations[share.LimitsAnnotation] == "":
		*found = append(*found, unchangedProbe(c))
	case c.ProbeError == nil || isUntrusted(c.ProbeError):
	case strings.Contains(c.ProbeError.Error(), "webhook has not started"):
		found.fault("it has not started, so GPU pods are refused", "get its pods running. "+wayOut)
	case strings.Contains(c.ProbeError.Error(), "failed calling webhook"):
		found.fault("the API server cannot call it: "+c.ProbeError.Error(),
			"get its pods ready, and let the control plane reach their port through firewalls and network policies, or set the chart's webhook.hostNetwork. "+wayOut)
	default:
		found.warn("a trial pod was refused, so admission is untested: "+c.ProbeError.Error(), "name another namespace with -n")
	}
}

func unchangedProbe(c state) Finding {
	namespace := labels.Set{corev1.LabelMetadataName: c.Probe.Namespace}
	for _, configuration := range c.Mutating.Items {
		for _, hook := range configuration.Webhooks {
			if selector, err := metav1.LabelSelectorAsSelector(hook.NamespaceSelector); err == nil && !selector.Matches(namespace) {
				return Finding{Warning, "namespace " + c.Probe.Namespace + " is excluded, so admission is untested", "name another namespace with -n"}
			}
		}
	}
	return Finding{Fault, "a trial share pod passed admission unchanged", reinstall}
}

func isUntrusted(err error) bool {
	return err != nil && (strings.Contains(err.Error(), "x509:") || strings.Contains(err.Error(), "tls:"))
}

func checkCertificates(c state, found *findings) {
	const fix = "the webhook renews its certificate and the caBundle while it runs, unless cert-manager was chosen: " +
		"see the logs of whichever it is, and have GitOps tools ignore the Secret's data and caBundle"
	if isUntrusted(c.ProbeError) {
		found.fault("the API server does not trust the webhook: "+c.ProbeError.Error(), fix)
	}
	bundles := map[string][]byte{}
	for _, configuration := range c.Mutating.Items {
		for _, hook := range configuration.Webhooks {
			bundles["mutating webhook "+hook.Name] = hook.ClientConfig.CABundle
		}
	}
	for _, configuration := range c.Validating.Items {
		for _, hook := range configuration.Webhooks {
			bundles["validating webhook "+hook.Name] = hook.ClientConfig.CABundle
		}
	}
	for _, name := range slices.Sorted(maps.Keys(bundles)) {
		authorities, err := cert.ParseCertsPEM(bundles[name])
		if err != nil {
			found.fault("the caBundle of "+name+" holds no certificate", fix)
			continue
		}
		end := slices.MaxFunc(authorities, func(a, b *x509.Certificate) int { return a.NotAfter.Compare(b.NotAfter) }).NotAfter
		if left := end.Sub(c.Now); left < 0 {
			found.fault(fmt.Sprintf("the caBundle of %s expired on %s", name, end.Format(time.DateOnly)), fix)
		} else if left < expiryNotice {
			found.warn(fmt.Sprintf("the caBundle of %s expires on %s", name, end.Format(time.DateOnly)), fix)
		}
	}
}

func checkScheduler(c state, found *findings) {
	component := "scheduler"
	// Where the cluster's own scheduler serves the profiles, the extender runs alone.
	if c.deployment("extender") != nil {
		component = "extender"
	}
	checkDeployment(c, found, component, "share pods stay Pending")
	if d := c.deployment(component); d != nil {
		checkSchedulerVersion(d, c.Version, found)
	}
}

var schedulerTag = regexp.MustCompile(`kube-scheduler:(v\d+\.\d+)`)

// checkSchedulerVersion applies Kubernetes' skew policy. A chart that is rendered with no cluster at hand can only guess the version.
func checkSchedulerVersion(d *appsv1.Deployment, server *version.Version, found *findings) {
	for _, container := range d.Spec.Template.Spec.Containers {
		tag := schedulerTag.FindStringSubmatch(container.Image)
		if tag == nil {
			continue
		}
		if v, err := version.ParseGeneric(tag[1]); err == nil && (v.Minor() > server.Minor() || v.Minor()+1 < server.Minor()) {
			found.warn(fmt.Sprintf("kube-scheduler %s does not support Kubernetes %s", tag[1], server),
				"run `helm upgrade`, or give `helm template` the cluster's --kube-version; and check the chart's scheduler.image.tag")
		}
	}
}

func (c state) deployment(component string) *appsv1.Deployment {
	i := slices.IndexFunc(c.Deployments.Items, func(d appsv1.Deployment) bool { return d.Labels[cluster.ComponentLabel] == component })
	if i < 0 {
		return nil
	}
	return &c.Deployments.Items[i]
}

func checkDeployment(c state, found *findings, component, consequence string) {
	d := c.deployment(component)
	if d == nil {
		found.fault("its Deployment is missing, so "+consequence, reinstall)
		return
	}
	look := fmt.Sprintf("see why with `kubectl describe pods -n %s -l %s=%s`", d.Namespace, cluster.ComponentLabel, component)
	// There is no pod to describe if a quota or pod security refuses them all.
	for _, condition := range d.Status.Conditions {
		if condition.Type == appsv1.DeploymentReplicaFailure && condition.Status == corev1.ConditionTrue {
			look = "let its pods be created: " + condition.Message
		}
	}
	switch ready, want := d.Status.ReadyReplicas, *d.Spec.Replicas; {
	case want == 0:
		found.fault("it is scaled to zero, so "+consequence, fmt.Sprintf("kubectl scale deployment -n %s %s --replicas=2", d.Namespace, d.Name))
	case ready == 0:
		found.fault("no replica is ready, so "+consequence, look)
	case ready < want:
		found.warn(fmt.Sprintf("%d of %d replicas are ready", ready, want), look)
	}
}

func checkPolicies(c state, found *findings) {
	for _, policy := range c.Policies.Items {
		if valid := meta.FindStatusCondition(policy.Status.Conditions, v1alpha1.GPUPolicyValid); valid != nil && valid.Status == metav1.ConditionFalse {
			found.fault(fmt.Sprintf("GPUPolicy %s/%s is invalid: %s", policy.Namespace, policy.Name, valid.Message),
				fmt.Sprintf("kubectl edit gpupolicy -n %s %s", policy.Namespace, policy.Name))
		}
	}
}
