package sandbox

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	nodev1 "k8s.io/api/node/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/e2e/internal/image"
	"github.com/gpuslice/gpuslice/e2e/internal/progress"
)

// Where and as what the chart is installed.
const (
	Namespace   = "gpuslice-system"
	ReleaseName = "gpuslice"
)

const nvidiaRuntime = "nvidia"

// Component is one of the chart's workloads.
type Component string

// The chart's workloads.
const (
	Webhook   Component = "webhook"
	Scheduler Component = "scheduler"
	Agent     Component = "agent"
)

// Key names the component's workload, and its ServiceAccount, ConfigMap and Service.
func (c Component) Key() client.ObjectKey {
	return client.ObjectKey{Namespace: Namespace, Name: ReleaseName + "-" + string(c)}
}

// Selector selects the component's objects and pods.
func (c Component) Selector() client.MatchingLabels {
	return client.MatchingLabels{"app.kubernetes.io/name": "gpuslice", "app.kubernetes.io/component": string(c)}
}

func (c Component) program() string {
	if c == Scheduler {
		return "gpuslice-extender"
	}
	return "gpuslice-" + string(c)
}

// Release describes an installation of the chart.
type Release struct {
	// Set holds chart values as helm's --set takes them.
	Set []string
	// Values holds chart values as YAML.
	Values string
	// Without lists components that are neither built nor run. Without the
	// webhook, its configurations are removed too, so pods pass unchanged.
	Without []Component
	// Dist is a folder that `make dist` wrote, to install from in place of the checkout.
	Dist string
}

func (r Release) components() []Component {
	return slices.DeleteFunc([]Component{Webhook, Scheduler, Agent}, func(c Component) bool { return slices.Contains(r.Without, c) })
}

// Install installs or upgrades gpuslice, and waits until it is ready for pods.
func (s *Sandbox) Install(ctx context.Context, r Release) error {
	chart, set, err := s.supply(ctx, r)
	if err != nil {
		return err
	}
	return progress.Step("installing the chart", func() error {
		runtimeClass := &nodev1.RuntimeClass{ObjectMeta: metav1.ObjectMeta{Name: nvidiaRuntime}, Handler: nvidiaRuntime}
		if err := errors.Join(s.awaitDriver(ctx), client.IgnoreAlreadyExists(s.Client.Create(ctx, runtimeClass))); err != nil {
			return err
		}
		if err := s.helmUpgrade(ctx, chart, set, r); err != nil {
			return err
		}
		if slices.Contains(r.Without, Webhook) {
			const kinds = "mutatingwebhookconfigurations,validatingwebhookconfigurations"
			if _, err := s.Exec(ctx, "kubectl", "delete", kinds, "--selector=app.kubernetes.io/name=gpuslice"); err != nil {
				return err
			}
		}
		if s.Mode == ProcessesOnly {
			if err := s.startAsProcesses(ctx, r.components()); err != nil {
				return err
			}
		}
		return s.AwaitReady(ctx, r.components()...)
	})
}

// supply makes the release's programs available, and returns its chart and the values that select them.
func (s *Sandbox) supply(ctx context.Context, r Release) (chart string, set []string, err error) {
	if r.Dist != "" {
		chart, err := s.importDist(ctx, r.Dist)
		return chart, nil, err
	}
	chart = filepath.Join(s.Checkout, "charts", "gpuslice")
	var packages []string
	for _, c := range r.components() {
		packages = append(packages, image.Packages(c.program())...)
	}
	if len(packages) == 0 {
		return chart, nil, nil
	}
	if err := s.Build(ctx, packages...); err != nil || s.Mode == ProcessesOnly {
		return chart, nil, err
	}

	// The tag follows the programs, so that pods roll when one has changed.
	digest := sha256.New()
	for _, pkg := range packages {
		program, err := os.ReadFile(s.Program(filepath.Base(pkg)))
		if err != nil {
			return "", nil, err
		}
		digest.Write(program)
	}
	tag := fmt.Sprintf("dev-%.5x", digest.Sum(nil))
	var images []image.Image
	for _, c := range r.components() {
		images = append(images, image.ForProgram(s.buildDir(), c.program(), tag))
	}
	return chart, []string{"image.tag=" + tag}, s.LoadImages(ctx, images...)
}

func (s *Sandbox) importDist(ctx context.Context, dir string) (chart string, err error) {
	files, err := os.ReadDir(dir)
	if err != nil {
		return "", err
	}
	for _, file := range files {
		switch path := filepath.Join(dir, file.Name()); filepath.Ext(path) {
		case ".tgz":
			chart = path
		case ".tar":
			if err := s.ImportImage(ctx, path); err != nil {
				return "", err
			}
		}
	}
	if chart == "" {
		return "", fmt.Errorf("%s holds no packaged chart: write it with `make dist`", dir)
	}
	return chart, nil
}

func (s *Sandbox) helmUpgrade(ctx context.Context, chart string, set []string, r Release) error {
	set = append(set, "agent.driverRoot="+s.DriverRoot())
	parked := r.Without
	if s.Mode == ProcessesOnly {
		address, err := FreeAddress()
		if err != nil {
			return err
		}
		_, port, _ := strings.Cut(address, ":")
		set, parked = append(set, "webhook.port="+port), []Component{Webhook, Scheduler, Agent}
	}
	for _, c := range parked {
		if c == Agent {
			set = append(set, "agent.nodeSelector.parked=nowhere")
		} else {
			set = append(set, string(c)+".replicas=0")
		}
	}
	if err := os.WriteFile(s.file("values.yaml"), []byte(r.Values), 0o600); err != nil {
		return err
	}
	args := []string{"upgrade", "--install", ReleaseName, chart, "--namespace", Namespace, "--create-namespace", "--values", s.file("values.yaml")}
	for _, value := range append(set, r.Set...) {
		args = append(args, "--set", value)
	}
	_, err := s.Exec(ctx, "helm", args...)
	return err
}

// AwaitReady waits until the components do their jobs.
func (s *Sandbox) AwaitReady(ctx context.Context, components ...Component) error {
	for _, c := range components {
		err := Await(ctx, "the "+string(c), func(ctx context.Context) error {
			if err := s.rolledOut(ctx, c); err != nil {
				return err
			}
			switch c {
			case Webhook:
				return s.admitsShares(ctx)
			case Agent:
				return s.offersCards(ctx)
			}
			return nil
		})
		if err != nil {
			return fmt.Errorf("%w\n%s", err, s.Logs(context.WithoutCancel(ctx), c, 20))
		}
	}
	return nil
}

func (s *Sandbox) rolledOut(ctx context.Context, c Component) error {
	if s.Mode == ProcessesOnly {
		return nil
	}
	if c == Agent {
		var set appsv1.DaemonSet
		if err := s.Client.Get(ctx, c.Key(), &set); err != nil {
			return err
		}
		if now := set.Status; now.ObservedGeneration != set.Generation || now.UpdatedNumberScheduled == 0 || now.NumberAvailable == 0 {
			return errors.New("no current pod is available")
		}
		return nil
	}
	var deployment appsv1.Deployment
	if err := s.Client.Get(ctx, c.Key(), &deployment); err != nil {
		return err
	}
	now, want := deployment.Status, *deployment.Spec.Replicas
	if now.ObservedGeneration != deployment.Generation || now.Replicas != want || now.UpdatedReplicas != want || now.AvailableReplicas != want {
		return fmt.Errorf("%d of %d pods are available and %d are current", now.AvailableReplicas, want, now.UpdatedReplicas)
	}
	return nil
}

func (s *Sandbox) admitsShares(ctx context.Context) error {
	pod := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: "default", GenerateName: "probe-", Annotations: map[string]string{share.GPUAnnotation: "1%"}},
		Spec:       corev1.PodSpec{Containers: []corev1.Container{{Name: "main", Image: PauseImage}}},
	}
	if err := s.Client.Create(ctx, pod, client.DryRunAll); err != nil {
		return err
	}
	if pod.Annotations[share.LimitsAnnotation] == "" {
		return errors.New("a share pod passed unchanged")
	}
	return nil
}

func (s *Sandbox) offersCards(ctx context.Context) error {
	var node v1alpha1.GPUNode
	if err := s.Client.Get(ctx, client.ObjectKey{Name: NodeName}, &node); err != nil {
		return err
	}
	if !meta.IsStatusConditionTrue(node.Status.Conditions, v1alpha1.GPUNodeReady) {
		return fmt.Errorf("its GPUNode is not ready: %v", node.Status.Conditions)
	}
	return nil
}

// Logs returns the last lines that a component's programs wrote.
func (s *Sandbox) Logs(ctx context.Context, c Component, lines int) string {
	if s.Mode == ProcessesOnly {
		return s.processLogs(c, lines)
	}
	selector := "--selector=app.kubernetes.io/component=" + string(c)
	pods, _ := s.Exec(ctx, "kubectl", "get", "pods", "--namespace", Namespace, selector)
	logs, _ := s.Exec(ctx, "kubectl", "logs", "--namespace", Namespace, selector, "--all-containers", "--ignore-errors", fmt.Sprint("--tail=", lines))
	return pods + logs
}
