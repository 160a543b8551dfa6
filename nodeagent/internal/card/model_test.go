package card

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/nodeagent/internal/cgroup"
	"github.com/gpuslice/gpuslice/nodeagent/internal/gpu"
	"github.com/gpuslice/gpuslice/nodeagent/internal/podstore"
)

// The model's card runs one kernel at a time, and is sampled in periods, as the simulated driver's is.
const kernel, samplePeriod = 10 * time.Millisecond, 17

// program is a container with one process on the model's card. Its pid is its index plus one.
type program struct {
	// share and wants are percentages of the card.
	share, wants int
	// ahead is the work that it queues whenever it is thawed, beyond one kernel.
	ahead        time.Duration
	probeSeconds int32
	policy       v1alpha1.Enforcement
	foreign      bool

	pod    *podstore.Pod
	credit int
	queued time.Duration
	// length is that of its pauses. The present one began at since, and lasts until thaw.
	length      time.Duration
	since, thaw time.Time
	// longest is the longest pause that it has had.
	longest time.Duration
}

// model closes the loop: Step's pauses decide who runs, and who ran is Step's next sample.
type model struct {
	*scenario
	programs []program
	// lag delays the samples by that many periods. With coarse, each period's time is put down to one process.
	lag    int
	coarse bool
	random *rand.Rand

	// ran holds the pid that ran each kernel, or zero. sampled is how many of them have been reported.
	ran           []int
	sampled, next int
}

func newModel(programs ...program) *model {
	m := &model{scenario: newScenario(), programs: slices.Clone(programs), random: rand.New(rand.NewPCG(1, 2))}
	for i, p := range programs {
		if name := fmt.Sprint(i); !p.foreign {
			m.programs[i].pod = m.scenario.run(name, share.Use{MemoryMiB: 1, ComputeMilli: int64(p.share) * 10}, p.policy).Pod
		}
		m.hold(fmt.Sprint(i), i+1, 1)
	}
	for _, p := range m.programs {
		if p.probeSeconds > 0 {
			m.pods.Observe(&corev1.Pod{
				ObjectMeta: metav1.ObjectMeta{UID: types.UID(p.pod.UID), Annotations: map[string]string{share.LimitsAnnotation: ""}},
				Spec:       corev1.PodSpec{Containers: []corev1.Container{{Name: "main", LivenessProbe: &corev1.Probe{TimeoutSeconds: p.probeSeconds}}}},
			})
		}
	}
	return m
}

// run lets time pass, and returns the percentage of it that each program had the card.
func (m *model) run(d time.Duration) []float64 {
	got := make([]float64, len(m.programs))
	for range d / kernel {
		if len(m.ran)%int(cgroup.Period/kernel) == 0 {
			m.pulse()
		}
		pid := m.deal()
		if pid > 0 {
			got[pid-1] += 100 * kernel.Seconds() / d.Seconds()
		}
		m.ran, m.in.Now = append(m.ran, pid), m.in.Now.Add(kernel)
		if len(m.ran)%int(m.in.Interval/kernel) == 0 {
			m.sample()
		}
	}
	return got
}

// pulse begins a period as the throttler does.
func (m *model) pulse() {
	for i := range m.programs {
		p := &m.programs[i]
		if p.thaw.Before(m.in.Now) {
			p.since = m.in.Now
		}
		p.thaw = m.in.Now.Add(cgroup.PausedFor(p.length, p.since, m.in.Now))
		p.longest = max(p.longest, p.thaw.Sub(p.since))
	}
}

// deal runs one kernel of the next program in turn that has any.
func (m *model) deal() (pid int) {
	for i := range m.programs {
		p := &m.programs[i]
		if p.credit = min(p.credit+p.wants, 300); p.thaw.Before(m.in.Now.Add(kernel)) {
			p.queued = kernel + p.ahead
		}
	}
	for range m.programs {
		m.next = (m.next + 1) % len(m.programs)
		if p := &m.programs[m.next]; p.credit >= 100 && p.queued > 0 {
			p.credit, p.queued = p.credit-100, p.queued-kernel
			return m.next + 1
		}
	}
	return 0
}

// sample reports as NVML does: how busy the card was in the last period alone, and who ran since the last call.
func (m *model) sample() {
	end := max(len(m.ran)/samplePeriod-m.lag, 0) * samplePeriod
	activity, total := gpu.Activity{Busy: m.utilization.Busy, ByPID: map[int]float64{}}, 0.0
	for period := range slices.Chunk(m.ran[m.sampled:end], samplePeriod) {
		pids := slices.DeleteFunc(slices.Clone(period), func(pid int) bool { return pid == 0 })
		activity.Busy, total = float64(len(pids))/samplePeriod, total+float64(len(pids))
		if m.coarse && len(pids) > 0 {
			pids = slices.Repeat([]int{pids[m.random.IntN(len(pids))]}, len(pids))
		}
		for _, pid := range pids {
			activity.ByPID[pid]++
		}
	}
	for pid := range activity.ByPID {
		activity.ByPID[pid] *= activity.Busy / total
	}
	m.sampled, m.utilization.Activity, m.actions = end, activity, nil
	m.step(Tick{})
	for _, pauses := range only[SetPauses](m.actions) {
		for i := range m.programs {
			m.programs[i].length = 0
		}
		for _, pause := range pauses {
			m.programs[pause.Processes[0].PID-1].length = pause.Length
		}
	}
}

// told returns the weaknesses of a program's pod.
func (m *model) told(i int) string {
	return strings.Join(m.state.Weaknesses(m.programs[i].pod, "main"), "; ")
}
