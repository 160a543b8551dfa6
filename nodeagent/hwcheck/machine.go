package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/nodeagent/internal/card"
	"github.com/gpuslice/gpuslice/nodeagent/internal/cgroup"
	"github.com/gpuslice/gpuslice/nodeagent/internal/enforcer"
	"github.com/gpuslice/gpuslice/nodeagent/internal/gpu"
	"github.com/gpuslice/gpuslice/nodeagent/internal/podstore"
)

const (
	cgroupRoot = "/sys/fs/cgroup"
	// waitTimeout bounds each wait. A first CUDA context can take many seconds.
	waitTimeout = time.Minute
)

// machine is the agent's loop, with workloads in cgroups that are named as a kubelet would name them.
type machine struct {
	options
	pods      *podstore.Store
	enforcer  *enforcer.Enforcer
	inventory enforcer.Snapshot
	card      v1alpha1.Card
	stopLoop  func() error

	workloads []*workload
	running   []podstore.Container
	// cgroups holds the folders that were made for them, parents first.
	cgroups []string
	started int
}

func openMachine(ctx context.Context, o options) (*machine, error) {
	m := &machine{options: o, pods: podstore.New()}
	m.pods.MarkSynced()
	tree := cgroup.Open(cgroupRoot)
	m.enforcer = enforcer.New(enforcer.Config{
		Open: (&gpu.Library{Root: o.driverRoot}).Open, Cgroups: tree, Pods: m.pods,
		Config: card.Config{Interval: time.Second, FaultQuiet: time.Minute}, IdleInterval: time.Second,
		Report: func(podstore.Incident) {}, Changed: func() {}, Log: logr.Discard(),
	})
	m.enforcer.SetNRI(true)
	loopCtx, cancel := context.WithCancel(ctx)
	ended := make(chan error, 1)
	go func() { ended <- m.enforcer.Run(loopCtx) }()
	m.stopLoop = func() error { cancel(); return <-ended }

	err := await(ctx, "the driver's first answers", func() bool {
		m.inventory = m.enforcer.Snapshot()
		return m.inventory.Settled
	})
	switch cards := m.inventory.Cards; {
	case err != nil:
	case m.inventory.DriverErr != nil:
		err = fmt.Errorf("found no GPU, so nothing was checked: %w; if the driver is not under %s, give --driver-root", m.inventory.DriverErr, o.driverRoot)
	case len(cards) == 0:
		err = errors.New("found no GPU, so nothing was checked: the driver lists no card")
	case o.card < 0 || o.card >= len(cards):
		err = fmt.Errorf("--card is %d; want 0 to %d", o.card, len(cards)-1)
	case cards[o.card].State != v1alpha1.CardReady:
		err = fmt.Errorf("card %d takes no shares: %s", o.card, cards[o.card].Message)
	case tree.CanPause() != nil:
		err = fmt.Errorf("run it as root: %w", tree.CanPause())
	default:
		m.card = cards[o.card]
		return m, nil
	}
	return nil, errors.Join(err, m.stopLoop())
}

func (m *machine) close() error { return errors.Join(m.stopLoop(), m.stopWorkloads()) }

// workload is a child process that stands for a share container.
type workload struct {
	podstore.Container
	process *os.Process
	// cgroupDir is its cgroup in the hierarchy that takes the driver's limits.
	cgroupDir string
	commands  io.Writer
	answers   *bufio.Reader
	// state is set once the process has ended.
	state atomic.Pointer[os.ProcessState]
}

// start runs a workload with that share. It has not touched the card yet.
func (m *machine) start(ctx context.Context, use share.Use) (*workload, error) {
	m.started++
	pod := &podstore.Pod{
		UID:        fmt.Sprintf("%08x-0000-0000-0000-%012x", os.Getpid(), m.started),
		Limits:     share.Limits{Containers: []share.ContainerLimits{{Name: "main"}}},
		Allocation: share.Allocation{Containers: []share.ContainerAllocation{{Name: "main", Cards: []share.Grant{{UUID: m.card.UUID, Use: use}}}}},
	}
	w := &workload{Container: podstore.Container{Pod: pod, ID: fmt.Sprintf("%064x", m.started), Name: "main", Admitted: true}}

	cmd := exec.CommandContext(ctx, "/proc/self/exe", workloadArgument)
	cmd.Env, cmd.Stderr = append(os.Environ(), "CUDA_VISIBLE_DEVICES="+m.card.UUID), os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	commands, inErr := cmd.StdinPipe()
	answers, outErr := cmd.StdoutPipe()
	if err := errors.Join(inErr, outErr, cmd.Start()); err != nil {
		return nil, err
	}
	w.process, w.commands, w.answers = cmd.Process, commands, bufio.NewReader(answers)
	go func() {
		_ = cmd.Wait() // The state says how it ended.
		w.state.Store(cmd.ProcessState)
	}()
	m.workloads, m.running = append(m.workloads, w), append(m.running, w.Container)
	m.pods.SetRunning(m.running)
	return w, m.contain(w)
}

// contain puts a workload in a cgroup of its own, in each hierarchy that the agent uses.
func (m *machine) contain(w *workload) error {
	hierarchies := []string{filepath.Join(cgroupRoot, "freezer"), filepath.Join(cgroupRoot, "memory")}
	if _, err := os.Stat(filepath.Join(cgroupRoot, "cgroup.controllers")); err == nil {
		hierarchies = []string{cgroupRoot}
	}
	for _, hierarchy := range hierarchies {
		pod := filepath.Join(hierarchy, "gpuslice-hwcheck-pod"+w.Pod.UID)
		container := filepath.Join(pod, w.ID)
		m.cgroups, w.cgroupDir = append(m.cgroups, pod, container), container
		if err := os.MkdirAll(container, 0o755); err != nil {
			return err
		}
		// The driver charges memory through one of these, where the machine has it.
		for _, controller := range []string{"+dmem", "+misc"} {
			_ = os.WriteFile(filepath.Join(pod, "cgroup.subtree_control"), []byte(controller), 0)
		}
		if err := os.WriteFile(filepath.Join(container, "cgroup.procs"), []byte(strconv.Itoa(w.process.Pid)), 0); err != nil {
			return err
		}
	}
	return nil
}

// stopWorkloads ends every workload, and removes its cgroups.
func (m *machine) stopWorkloads() error {
	m.pods.SetRunning(nil)
	for _, w := range m.workloads {
		_ = w.process.Kill() // It may have ended already.
	}
	var errs []error
	for _, dir := range slices.Backward(m.cgroups) {
		// A cgroup is busy until its process has ended, and the enforcer has removed its freezer cgroup.
		errs = append(errs, await(context.Background(), "the removal of "+dir, func() bool {
			err := os.Remove(dir)
			return err == nil || errors.Is(err, os.ErrNotExist)
		}))
	}
	m.workloads, m.running, m.cgroups = nil, nil, nil
	return errors.Join(errs...)
}

// ask gives the workload a command, and returns the number in its answer.
func (w *workload) ask(command string, argument int64) (int64, error) {
	if _, err := fmt.Fprintln(w.commands, command, argument); err != nil {
		return 0, err
	}
	answer, err := w.answers.ReadString('\n')
	if err != nil {
		return 0, errors.New("the workload has ended")
	}
	number, err := strconv.ParseInt(strings.TrimSpace(answer), 10, 64)
	if err != nil {
		return 0, errors.New(strings.TrimSpace(answer))
	}
	return number, nil
}

func (w *workload) hasEnded() bool { return w.state.Load() != nil }

func await(ctx context.Context, what string, done func() bool) error {
	err := wait.PollUntilContextTimeout(ctx, 10*time.Millisecond, waitTimeout, true, func(context.Context) (bool, error) { return done(), nil })
	if errors.Is(err, context.DeadlineExceeded) {
		return fmt.Errorf("waited %v in vain for %s", waitTimeout, what)
	}
	return err
}

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(d):
		return nil
	}
}
