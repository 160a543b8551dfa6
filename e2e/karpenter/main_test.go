// Package karpenter tests autoscaling against the real Karpenter, whose kwok provider makes Node objects in place of machines.
package karpenter

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/yaml"

	"github.com/gpuslice/gpuslice/e2e/internal/harness"
	"github.com/gpuslice/gpuslice/e2e/internal/sandbox"
	"github.com/gpuslice/gpuslice/e2e/internal/tools"
)

// Karpenter listens on every address, so the sandbox must be one with a network of its own.
func TestMain(m *testing.M) {
	harness.Main(m, sandbox.Options{Mode: sandbox.WithKubelet}, release(true))
}

func release(autoscaling bool) sandbox.Release {
	return sandbox.Release{
		Set: []string{fmt.Sprint("autoscaling.enabled=", autoscaling), "autoscaling.backoff=30s", "webhook.replicas=1"},
	}
}

// startKarpenter starts it once, with the manual's overlays, and returns the manual's NodePool. Until it is
// initialized, a node of the kwok provider has only as much of an overlay's resources as its first pods requested,
// and Karpenter buys more for the next. So the larger instance type, which bursts use, also declares them itself.
var startKarpenter = sync.OnceValues(func() (pool *unstructured.Unstructured, err error) {
	ctx, cluster := context.Background(), harness.Cluster
	bin, err := tools.Karpenter.Install(ctx)
	if err != nil {
		return nil, err
	}
	source, err := tools.Karpenter.Source(ctx)
	if err != nil {
		return nil, err
	}
	crds := []string{"--filename", filepath.Join(source, "pkg/apis/crds"), "--filename", filepath.Join(source, "kwok/apis/crds")}
	for _, verb := range [][]string{{"apply", "--server-side"}, {"wait", "--for=condition=Established"}} {
		if _, err := cluster.Exec(ctx, "kubectl", append(verb, crds...)...); err != nil {
			return nil, err
		}
	}
	manual, err := os.ReadFile(filepath.Join(cluster.Checkout, "docs/autoscaling.md"))
	if err != nil {
		return nil, err
	}
	_, example, _ := strings.Cut(string(manual), "```yaml\n")
	example, _, _ = strings.Cut(example, "```")
	const nodeClass = "{apiVersion: karpenter.kwok.sh/v1alpha1, kind: KWOKNodeClass, metadata: {name: default}, spec: {nodeRegistrationDelay: 5s}}"
	for _, document := range append(strings.Split(example, "---\n"), nodeClass) {
		object := &unstructured.Unstructured{}
		if err := yaml.Unmarshal([]byte(document), object); err != nil {
			return nil, err
		}
		if object.GetKind() == "NodePool" {
			pool = object
			continue
		}
		err = errors.Join(err, sandbox.Await(ctx, "a "+object.GetKind(), func(ctx context.Context) error {
			return cluster.Client.Create(ctx, object, client.FieldValidation("Strict"))
		}))
	}
	go cloud.run(ctx)
	return pool, errors.Join(err, cluster.StartProcess("karpenter", filepath.Join(bin, "karpenter"),
		"--disable-leader-election", "--feature-gates=NodeOverlay=true", "--metrics-port=18080", "--health-probe-port=18081",
		"--instance-types-file-path="+filepath.Join(cluster.Checkout, "e2e/karpenter/testdata/instance-types.json")))
})
