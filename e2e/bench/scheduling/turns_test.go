package scheduling

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/e2e/internal/bookings"
	"github.com/gpuslice/gpuslice/e2e/internal/harness"
)

// stockConfiguration is the scheduler's default, but for the sample and the chart's rate limits: at its own it would bind 50 pods a second.
const stockConfiguration = `apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
clientConnection: {kubeconfig: %q, qps: 500, burst: 1000}
leaderElection: {leaderElect: false}
percentageOfNodesToScore: %d
`

// takeTurn returns a turn's pods a second, and leaves the cluster as it was. The pods' shapes depend on the run alone.
func (c *cluster) takeTurn(name string, run int) float64 {
	defer c.emptyTeam()
	adapt := func(int, *corev1.Pod, share.Share) {}
	switch name {
	case "plain":
	case "stock":
		adapt = forStock
	case "quota":
		c.limitTeam(*queued, 0)
		adapt = func(_ int, pod *corev1.Pod, _ share.Share) { gated(pod) }
	case "fixed", "fleet":
		adapt = c.shareFleet(name == "fleet")
	default:
		c.b.Fatalf("-turns has %q: use stock, plain, quota, fixed or fleet", name)
	}
	turn := fmt.Sprint(name, "-", run)
	c.create(*queued, func(i int) *corev1.Pod {
		pod, s := mixedPod(run**queued + i)
		pod.Namespace, pod.Name = team, fmt.Sprintf("%s-%05d", turn, i)
		adapt(i, pod, s)
		return labelled(pod, turn)
	})
	binds, writes := c.watchBinds(turn), c.writes()
	defer func() {
		writes = c.writesSince(writes)
		c.b.Log(turn, "wrote", writes)
		if writes["POST pods/eviction"] > 0 {
			c.b.Error("pods were evicted, on a cluster that has room for all that can run")
		}
	}()

	if name == "stock" {
		config := filepath.Join(c.Dir, "stock.yaml")
		harness.Must(c.b, os.WriteFile(config, fmt.Appendf(nil, stockConfiguration, c.Kubeconfig(), *sampled), 0o600))
		harness.Must(c.b, c.StartProcess("stock", "kube-scheduler", "--config="+config, "--secure-port=0"))
		defer c.stop("stock")
		return c.pace(turn, binds, "stock")
	}
	r := c.start(0, "--reserve-after="+keepAfter(name).String())
	defer c.stop(r.KubeScheduler, r.Process)
	return c.pace(turn, binds, r.KubeScheduler, r.Process)
}

// keepAfter is short where places are to be kept within the turn, and otherwise the chart's default.
func keepAfter(turn string) time.Duration {
	if turn == "fleet" {
		return time.Second
	}
	return 15 * time.Minute
}

func (c *cluster) emptyTeam() {
	harness.Must(c.b, c.Client.DeleteAllOf(c.b.Context(), &corev1.Pod{}, client.InNamespace(team), client.GracePeriodSeconds(0)))
	harness.Must(c.b, c.Client.DeleteAllOf(c.b.Context(), &v1alpha1.GPUQuota{}, client.InNamespace(team)))
}

func forStock(_ int, pod *corev1.Pod, s share.Share) {
	pod.Spec.SchedulerName, pod.Annotations = corev1.DefaultSchedulerName, nil
	for name := range s.Resources() {
		delete(pod.Spec.Containers[0].Resources.Requests, name)
		delete(pod.Spec.Containers[0].Resources.Limits, name)
	}
	countInThousandths(pod, s)
}

// shareFleet puts a small pod on a tenth of the nodes, and has a few pods wait for whole nodes that no eviction can empty.
// With features, each small pod is idle or movable. Of the turn's pods, as the result adapts them, half then borrow,
// a quarter are in gangs, a quarter are movable and a quarter have an idle rule. Without, the same pods are all within a fixed quota.
func (c *cluster) shareFleet(features bool) func(int, *corev1.Pod, share.Share) {
	const gangSize, wholeNodePods, meanShare = 4, 5, 0.275
	small, large := bookings.Part(50), bookings.Part(share.WholeCompute)
	large.Cards = cardsPerNode
	idleRule := func(l *share.Limits) { l.Idle = share.Idle{AfterSeconds: 1, Action: v1alpha1.IdleReclaim} }
	movable := func(l *share.Limits) { l.Movable = true }

	running, cards := len(c.nodes)/10, len(c.nodes)*cardsPerNode
	if features {
		c.limitTeam(running/20+wholeNodePods*cardsPerNode+int(float64(*queued)*meanShare/2), cards)
	} else {
		c.limitTeam(cards, 0)
	}
	c.create(running, func(i int) *corev1.Pod {
		pod := controlled(bookings.Pod(team, fmt.Sprint("small-", i), small))
		switch {
		case !features:
		case i%2 == 0:
			editLimits(c.b, pod, movable)
		default:
			editLimits(c.b, pod, idleRule)
			pod.Status.Conditions = []corev1.PodCondition{{Type: share.ConditionIdle, Status: corev1.ConditionTrue, LastTransitionTime: metav1.Now()}}
		}
		// No node's last card is more than 95% full.
		return bind(c.b, pod, small, c.nodes[10*i], cardsPerNode-1)
	})
	c.create(wholeNodePods, func(i int) *corev1.Pod {
		return gated(controlled(bookings.Pod(team, fmt.Sprint("whole-node-", i), large)))
	})

	return func(i int, pod *corev1.Pod, _ share.Share) {
		gated(controlled(pod))
		switch group := i / gangSize; {
		case !features:
		case group%4 == 0 && group < *queued/gangSize:
			pod.Annotations[share.GangAnnotation], pod.Annotations[share.GangSizeAnnotation] = fmt.Sprint("gang-", group), fmt.Sprint(gangSize)
		case group%4 == 1:
			editLimits(c.b, pod, movable)
		case group%4 == 2:
			editLimits(c.b, pod, idleRule)
		}
	}
}

// controlled gives a pod a controller of its own, which need not exist while no garbage collector runs.
func controlled(pod *corev1.Pod) *corev1.Pod {
	pod.OwnerReferences = []metav1.OwnerReference{{APIVersion: "apps/v1", Kind: "ReplicaSet", Name: pod.Name, UID: types.UID(pod.Name), Controller: new(true)}}
	return pod
}

func editLimits(b *testing.B, pod *corev1.Pod, edit func(*share.Limits)) {
	limits, err := share.LimitsOf(pod.Annotations)
	if err == nil {
		edit(limits)
		pod.Annotations[share.LimitsAnnotation], err = limits.Encode()
	}
	if err != nil {
		b.Error(err)
	}
}

// pace waits for a turn's binds and returns their rate. It logs the CPU time that each process took for a pod.
func (c *cluster) pace(turn string, binds *binds, processes ...string) (podsPerSecond float64) {
	processes = append(processes, "kube-apiserver", "etcd")
	already := len(binds.await(1))
	before := c.cpuSeconds(processes)
	times := binds.await(*queued)
	podsPerSecond = float64(*queued-1) / times[*queued-1].Sub(times[0]).Seconds()
	line := fmt.Sprintf("%.0f pods/s; CPU for a pod:", podsPerSecond)
	for i, after := range c.cpuSeconds(processes) {
		line += fmt.Sprintf(" %s %.2f ms", processes[i], 1000*(after-before[i])/float64(*queued-already))
	}
	c.b.Log(turn, line)
	return podsPerSecond
}
