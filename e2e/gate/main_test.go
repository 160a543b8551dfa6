// Package gate tests the gate under the real kubelet, containerd and runc.
// The files' order matters: the last test removes gpuslice.
package gate

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/prometheus/procfs"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/e2e/internal/driver"
	"github.com/gpuslice/gpuslice/e2e/internal/harness"
	"github.com/gpuslice/gpuslice/e2e/internal/image"
	"github.com/gpuslice/gpuslice/e2e/internal/sandbox"
)

const (
	// reserveMiB is the part of a share that the gate keeps for what the driver adds by itself.
	reserveMiB = 16
	// inspectImage is gpuload with the program inspect beside it.
	inspectImage = "localhost/inspect:latest"
)

var release = sandbox.Release{Set: []string{"webhook.replicas=1", "scheduler.replicas=1"}}

// machine has two cards for shares, and one that a test can have whole.
var machine = func() driver.Config {
	config := driver.Default()
	config.Cards = append(config.Cards, driver.T4(2))
	config.Cards[2].Name = "whole"
	return config
}()

func TestMain(m *testing.M) {
	// The tests mostly wait, so the number of cores is no reason to hold them back.
	if err := flag.Set("test.parallel", "16"); err != nil {
		panic(err)
	}
	harness.Main(m, sandbox.Options{Mode: sandbox.WithKubelet, Driver: &machine}, release)
}

var loadInspectImage = sync.OnceValue(func() error {
	ctx, node := context.Background(), harness.Cluster
	if err := node.Build(ctx, "./e2e/gate/inspect"); err != nil {
		return err
	}
	return node.LoadImages(ctx, image.Image{Name: inspectImage, Programs: []string{node.Program("gpuload"), node.Program("inspect")}})
})

// begin waits until every card has the level Gate, and returns a namespace.
func begin(t testing.TB) string {
	t.Helper()
	harness.Must(t, loadInspectImage())
	awaitGates(t, "")
	return harness.Namespace(t)
}

// awaitGates waits until the node offers every card at the level Gate, and has that hand-over if one is given.
func awaitGates(t testing.TB, handOver v1alpha1.HandOver) {
	t.Helper()
	harness.Eventually(t, "every card to have the level Gate", func(ctx context.Context) error {
		var node v1alpha1.GPUNode
		err := harness.Cluster.Client.Get(ctx, client.ObjectKey{Name: sandbox.NodeName}, &node)
		s := node.Status
		lower := slices.ContainsFunc(s.Cards, func(c v1alpha1.Card) bool { return c.Levels.Memory != v1alpha1.MemoryLevelGate })
		if lower || s.Summary != "3/3" || handOver != "" && s.HandOver != handOver {
			return errors.Join(fmt.Errorf("the status is %+v", s), err)
		}
		return nil
	})
}

// podWith returns a pod with that much of a shared card, such as "2Gi". The driver knows pods by name alone.
func podWith(namespace, name, memory string, args ...string) *corev1.Pod {
	pod := harness.Pod(namespace, name, "", args...)
	pod.Spec.Containers[0].Image = inspectImage
	pod.Annotations[string(share.ResourceMemory)], pod.Annotations[share.ModelsAnnotation] = memory, "T4"
	return pod
}

func wholeCardPod(namespace, name string, args ...string) *corev1.Pod {
	pod := harness.Pod(namespace, name, "1", args...)
	pod.Spec.Containers[0].Image, pod.Annotations[share.ModelsAnnotation] = inspectImage, "whole"
	return pod
}

// create tries again as a controller would, since many tests start at once and the webhook may not answer in time.
func create(t testing.TB, objects ...client.Object) {
	t.Helper()
	for _, object := range objects {
		harness.Eventually(t, object.GetName()+" to be admitted", func(ctx context.Context) error {
			return harness.Cluster.Client.Create(ctx, object)
		})
	}
}

// awaitLog waits until the pod has written all of the parts, and returns its log.
func awaitLog(t testing.TB, pod *corev1.Pod, parts ...string) (log string) {
	t.Helper()
	harness.Eventually(t, fmt.Sprintf("pod %s to write %q", pod.Name, parts), func(ctx context.Context) (err error) {
		log, err = harness.Logs(ctx, pod, "main")
		if slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(log, part) }) {
			return errors.Join(fmt.Errorf("it ends with %q", log[max(0, len(log)-1000):]), err)
		}
		return nil
	})
	return log
}

// execIn runs a command in a pod, and returns its output and error output.
func execIn(t testing.TB, pod *corev1.Pod, command ...string) string {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), sandbox.Patience)
	defer cancel()
	var output strings.Builder
	cmd := harness.Cluster.Command(ctx, "kubectl", append([]string{"exec", "--namespace", pod.Namespace, pod.Name, "--container", "main", "--"}, command...)...)
	cmd.Stdout, cmd.Stderr, cmd.WaitDelay = &output, &output, time.Second
	harness.Must(t, harness.Cluster.StartCommand(cmd))
	_ = cmd.Wait() // The output tells how it went.
	return output.String()
}

// expectRefused checks that another process in the pod cannot have that much memory.
func expectRefused(t testing.TB, pod *corev1.Pod, memory string) {
	t.Helper()
	if got := execIn(t, pod, "gpuload", "--memory", memory, "--for", "10s"); !strings.Contains(got, "out of memory") {
		t.Errorf("asking for %s in pod %s gave %q", memory, pod.Name, got)
	}
}

// expectUnharmed checks that the pod runs, has never restarted, and has been told of no kill and no weakness.
func expectUnharmed(t testing.TB, pod *corev1.Pod) {
	t.Helper()
	harness.AwaitPod(t, pod, "started", func(p *corev1.Pod) bool { return p.Status.Phase != corev1.PodPending })
	if status := pod.Status.ContainerStatuses[0]; status.State.Running == nil || status.RestartCount > 0 ||
		harness.Condition(pod, share.ConditionMemoryExceeded).Status == corev1.ConditionTrue ||
		harness.Condition(pod, share.ConditionWeakEnforcement).Status == corev1.ConditionTrue {
		t.Errorf("pod %s has %+v and %+v", pod.Name, status, pod.Status.Conditions)
	}
}

// gateOf returns the processes of a running pod's gate, by name: gpuslice-gate and gpuslice-spare.
func gateOf(t testing.TB, pod *corev1.Pod) map[string]procfs.Proc {
	t.Helper()
	_, id, _ := strings.Cut(pod.Status.ContainerStatuses[0].ContainerID, "://")
	found := map[string]procfs.Proc{}
	for _, p := range gateProcesses(t) {
		if args, _ := p.CmdLine(); slices.Contains(args, id) {
			name, _ := p.Comm()
			found[name] = p
		}
	}
	return found
}

func gateProcesses(t testing.TB) procfs.Procs {
	t.Helper()
	all, err := nodeProc(t).AllProcs()
	harness.Must(t, err)
	return slices.DeleteFunc(all, func(p procfs.Proc) bool {
		args, _ := p.CmdLine()
		return len(args) == 0 || args[0] != "gpuslice-gate"
	})
}

func nodeProc(t testing.TB) procfs.FS {
	t.Helper()
	proc, err := procfs.NewFS(harness.Cluster.HostPath("/proc"))
	harness.Must(t, err)
	return proc
}
