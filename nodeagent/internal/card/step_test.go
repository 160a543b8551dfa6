package card

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/nodeagent/internal/cgroup"
	"github.com/gpuslice/gpuslice/nodeagent/internal/gpu"
	"github.com/gpuslice/gpuslice/nodeagent/internal/podstore"
)

const uuid = "GPU-0"

var (
	errDriver = errors.New("unknown error")
	warn      = v1alpha1.Enforcement{Memory: v1alpha1.MemoryWarn, Compute: v1alpha1.ComputeWarn}
)

// scenario drives Step as the enforcer does, with a clock and a card of its own.
type scenario struct {
	state   State
	in      Input
	pods    *podstore.Store
	running []podstore.Container
	handles map[int]*cgroup.Process

	// These are the answers to the actions. An action for which hangs is true gets none.
	probe       ProbeResult
	list        ProcessList
	utilization Utilization
	charge      Charge
	killErr     error
	hangs       func(Action) bool

	actions []Action
}

// newScenario returns a card of 1000 usable MiB that can do everything, and has not been probed.
func newScenario() *scenario {
	s := &scenario{
		in:   Input{Config: Config{Interval: time.Second, FaultQuiet: 5 * time.Minute}, Now: time.Unix(1e9, 0), NRI: true},
		pods: podstore.New(), handles: map[int]*cgroup.Process{}, charge: Charge{Bytes: 1}, hangs: func(Action) bool { return false },
		probe: ProbeResult{Info: gpu.Info{UUID: uuid, TotalBytes: 1024 * share.MiB, ReservedBytes: 24 * share.MiB, ListsProcesses: true}},
	}
	s.pods.SetCard(uuid, 1000)
	s.pods.MarkSynced()
	return s
}

func is[T Action](action Action) bool { _, ok := action.(T); return ok }

func only[T Action](actions []Action) (found []T) {
	for _, action := range actions {
		if a, ok := action.(T); ok {
			found = append(found, a)
		}
	}
	return found
}

// run adds an admitted pod with one container. The name is also the pod's UID and the container's ID.
func (s *scenario) run(name string, use share.Use, policy v1alpha1.Enforcement) podstore.Container {
	c := podstore.Container{ID: name, Name: "main", Admitted: true, Pod: &podstore.Pod{
		UID: name, Name: name,
		Limits:     share.Limits{Enforcement: policy, Containers: []share.ContainerLimits{{Name: "main"}}},
		Allocation: share.Allocation{Containers: []share.ContainerAllocation{{Name: "main", Cards: []share.Grant{{UUID: uuid, Use: use}}}}},
	}}
	s.running = append(s.running, c)
	s.pods.SetRunning(s.running)
	return c
}

// hold sets the memory of a process of the named container, and lists the process if it is new.
func (s *scenario) hold(container string, pid int, bytes uint64) *Process {
	s.exit(pid)
	if s.handles[pid] == nil {
		s.handles[pid] = &cgroup.Process{Owner: cgroup.Owner{PodUID: container, ContainerID: container}, PID: pid, InnerPID: pid, Name: "python"}
	}
	s.list.Processes = append(s.list.Processes, Process{Process: gpu.Process{PID: pid, Bytes: bytes}, Handle: s.handles[pid]})
	return &s.list.Processes[len(s.list.Processes)-1]
}

func (s *scenario) exit(pid int) {
	s.list.Processes = slices.DeleteFunc(slices.Clone(s.list.Processes), func(p Process) bool { return p.PID == pid })
}

// tick lets that many intervals pass.
func (s *scenario) tick(n int) {
	for range n {
		s.in.Now = s.in.Now.Add(s.in.Interval)
		s.step(Tick{})
	}
}

func (s *scenario) step(sample Sample) {
	var actions []Action
	s.in.Sample, s.in.Pods = sample, s.pods.Snapshot()
	s.state, actions = Step(s.state, s.in)
	s.actions = append(s.actions, actions...)
	for _, action := range actions {
		if answer := s.answer(action); answer != nil && !s.hangs(action) {
			s.step(answer)
		}
	}
}

func (s *scenario) answer(action Action) Sample {
	switch a := action.(type) {
	case Probe:
		result := s.probe
		result.TriedLimits = a.SkipLimitsOf != result.Info.UUID
		return result
	case ListProcesses:
		return s.list
	case ReadUtilization:
		return s.utilization
	case ReadCharges:
		charges := Charges{}
		for id := range a {
			charges[id] = s.charge
		}
		return charges
	case SetLimit:
		return LimitResult{SetLimit: a}
	case Kill:
		return KillResult{Kill: a, Err: s.killErr}
	default:
		return nil
	}
}

func (s *scenario) status() string {
	c := s.state.Status
	return fmt.Sprintf("%s %s/%s: %s", c.State, c.Levels.Memory, c.Levels.Compute, c.Message)
}

func (s *scenario) reasons() (reasons []podstore.Reason) {
	for _, report := range only[Report](s.actions) {
		reasons = append(reasons, report.Reason)
	}
	return reasons
}

func expect[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("%s (-want +got):\n%s", what, diff)
	}
}

// expectText wants a part of the text, or no text at all.
func expectText(t *testing.T, got, want string) {
	t.Helper()
	if !strings.Contains(got, want) || want == "" && got != "" {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestStepLeavesTheStateThatItWasGiven(t *testing.T) {
	s := newScenario()
	s.run("a", share.Use{MemoryMiB: 100}, v1alpha1.Enforcement{})
	s.hold("a", 1, 50*share.MiB)
	s.tick(1)
	before, text := s.state, fmt.Sprintf("%+v", s.state)
	s.hold("a", 1, 500*share.MiB)
	s.tick(2)
	expect(t, "the earlier state", fmt.Sprintf("%+v", before), text)
}

func TestNothingIsPublishedWhileNothingChanges(t *testing.T) {
	s := newScenario()
	s.tick(1)
	expect(t, "published at first", slices.ContainsFunc(s.actions, is[Publish]), true)
	s.actions = nil
	s.tick(200)
	expect(t, "published later", slices.ContainsFunc(s.actions, is[Publish]), false)
}

func TestACallThatHangsIsNeverRepeated(t *testing.T) {
	for name, kind := range map[string]func(Action) bool{
		"probe": is[Probe], "list": is[ListProcesses], "utilisation": is[ReadUtilization], "charges": is[ReadCharges], "limit": is[SetLimit],
	} {
		s := newScenario()
		s.tick(1)
		s.hangs, s.actions = kind, nil
		c := s.run("a", share.Use{MemoryMiB: 100}, v1alpha1.Enforcement{})
		s.hold("a", 1, share.MiB)
		for range 10 {
			s.step(ContainerStarting{Container: c, Deadline: s.in.Now.Add(time.Second)})
			s.tick(60)
		}
		expect(t, name+" calls", len(slices.DeleteFunc(s.actions, func(a Action) bool { return !kind(a) })), 1)
	}
}
