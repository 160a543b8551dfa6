// Package observe watches the sandbox's node from outside: the agent's process
// and metrics, and what the simulated driver really gave to whom.
package observe

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/procfs"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpuslice/gpuslice/e2e/internal/driver"
	"github.com/gpuslice/gpuslice/e2e/internal/harness"
	"github.com/gpuslice/gpuslice/e2e/internal/sandbox"
)

// Agent returns the process of the agent's pod.
func Agent(t testing.TB) procfs.Proc {
	t.Helper()
	return Process(t, "--node-name="+sandbox.NodeName)
}

// Process waits for a process on the node whose arguments begin with the given ones. Its pid is the node's.
func Process(t testing.TB, args ...string) (found procfs.Proc) {
	t.Helper()
	proc, err := procfs.NewFS(harness.Cluster.HostPath("/proc"))
	harness.Must(t, err)
	harness.Eventually(t, fmt.Sprint("a process with ", args), func(context.Context) error {
		all, err := proc.AllProcs()
		for _, found = range all {
			if line, _ := found.CmdLine(); len(line) > len(args) && slices.Equal(line[1:1+len(args)], args) {
				return nil
			}
		}
		return errors.Join(errors.New("there is none"), err)
	})
	return found
}

// Metric sums the agent's series of that name whose labels include all of the given ones, such as `pod="a"`.
// It fails if there is none.
func Metric(ctx context.Context, name string, labels ...string) (float64, error) {
	var pods corev1.PodList
	if err := harness.Cluster.Client.List(ctx, &pods, client.InNamespace(sandbox.Namespace), sandbox.Agent.Selector()); err != nil || len(pods.Items) == 0 {
		return 0, errors.Join(errors.New("found no agent"), err)
	}
	page, err := harness.Cluster.Clientset.CoreV1().Pods(sandbox.Namespace).ProxyGet("http", pods.Items[0].Name, "8080", "/metrics", nil).DoRaw(ctx)
	if err != nil {
		return 0, err
	}
	sum, found := 0.0, false
	for line := range bytes.Lines(page) {
		series, value, _ := strings.Cut(strings.TrimSpace(string(line)), "} ")
		if strings.HasPrefix(series, name+"{") && !slices.ContainsFunc(labels, func(l string) bool { return !strings.Contains(series, l) }) {
			number, err := strconv.ParseFloat(value, 64)
			if err != nil {
				return 0, err
			}
			sum, found = sum+number, true
		}
	}
	if !found {
		return 0, fmt.Errorf("there is no %s with %v", name, labels)
	}
	return sum, nil
}

// Pod returns the labels that select a pod's series.
func Pod(pod *corev1.Pod) []string {
	return []string{fmt.Sprintf("namespace=%q", pod.Namespace), fmt.Sprintf("pod=%q", pod.Name)}
}

// State returns what the simulated driver knows now.
func State(t testing.TB) driver.State {
	t.Helper()
	state, err := harness.Driver(t).State()
	harness.Must(t, err)
	return state
}

// Percent returns how much of a card's time the named pods had between two states.
func Percent(from, to driver.State, pods ...string) float64 {
	busy := func(state driver.State) (sum time.Duration) {
		for _, card := range state.Cards {
			for _, p := range slices.Concat(card.Running, card.Ended) {
				if slices.Contains(pods, p.Host) {
					sum += p.Busy
				}
			}
		}
		return sum
	}
	return 100 * (busy(to) - busy(from)).Seconds() / to.Time.Sub(from.Time).Seconds()
}
