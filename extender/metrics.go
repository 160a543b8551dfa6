package extender

import (
	"errors"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/extender/internal/allocator"
	"github.com/gpuslice/gpuslice/extender/internal/ledger"
	"github.com/gpuslice/gpuslice/extender/internal/placement"
)

const (
	metricPrefix = "gpuslice_extender_"
	settleKind   = "settle"
)

func describe(name, help string, labels ...string) *prometheus.Desc {
	return prometheus.NewDesc(metricPrefix+name, help, labels, nil)
}

var (
	leaderDesc        = describe("leader", "1 while this extender holds the right to bind.")
	waitingDesc       = describe("waiting_pods", "Share pods that were tried and found no place.")
	holdsDesc         = describe("holds", "Pods for which a place is kept until they are bound.")
	reservationsDesc  = describe("reservations", "Bindings that were sent, and whose outcome the watch has yet to show.")
	cardsDesc         = describe("cards", "Installed cards.", "model")
	overbookedDesc    = describe("overbooked_cards", "Cards whose bound pods hold more memory or compute than there is.", "model")
	usableMemoryDesc  = describe("usable_memory_bytes", "Usable memory of the installed cards.", "model")
	bookedMemoryDesc  = describe("booked_memory_bytes", "Card memory that bound pods hold.", "model")
	bookedComputeDesc = describe("booked_compute_cards", "Compute that bound pods hold, in cards.", "model")
)

// metrics computes its gauges from a snapshot at each scrape, so no series outlives its object.
type metrics struct {
	server   *server
	requests *prometheus.HistogramVec
	binds    *prometheus.CounterVec
	writes   *prometheus.CounterVec
}

func newMetrics(s *server) *metrics {
	m := &metrics{
		server: s,
		requests: prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name:    metricPrefix + "request_duration_seconds",
			Help:    "Time to read and answer a request of the scheduler.",
			Buckets: []float64{.00025, .0005, .001, .002, .003, .004, .005, .01, .025, .05, .1, .5, 1, 5, 25},
		}, []string{"verb"}),
		binds: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: metricPrefix + "binds_total",
			Help: "Requests to bind, by result: bound, refused for lack of room, or failed.",
		}, []string{"result"}),
		writes: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: metricPrefix + "calls_total",
			Help: "Changes made to waiting pods, by kind: wake, withdraw, preempt or settle.",
		}, []string{"kind"}),
	}
	for _, result := range []string{"bound", "refused", "failed"} {
		m.binds.WithLabelValues(result)
	}
	for _, kind := range []allocator.Kind{allocator.Wake, allocator.Withdraw, allocator.Preempt, settleKind} {
		m.writes.WithLabelValues(string(kind))
	}
	return m
}

func (m *metrics) countBind(err error) {
	result := "bound"
	if errors.Is(err, placement.ErrNoRoom) {
		result = "refused"
	} else if err != nil {
		result = "failed"
	}
	m.binds.WithLabelValues(result).Inc()
}

func (m *metrics) Describe(out chan<- *prometheus.Desc) { prometheus.DescribeByCollect(m, out) }

func (m *metrics) Collect(out chan<- prometheus.Metric) {
	m.requests.Collect(out)
	m.binds.Collect(out)
	m.writes.Collect(out)
	gauge := func(desc *prometheus.Desc, value float64, labels ...string) {
		out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, value, labels...)
	}
	var holds, reservations float64
	// models counts bound pods only.
	models := map[string]struct{ cards, overbooked, usableMiB, bookedMiB, bookedMilli float64 }{}
	for n := range m.server.ledger.Snapshot().Nodes {
		for _, a := range n.Assumed {
			holds, reservations = holds+oneIf(!a.Reserved), reservations+oneIf(a.Reserved)
		}
		for _, card := range n.Without(func(p *ledger.Pod) bool { return !p.Bound() }).Cards() {
			sum := models[card.Model]
			sum.cards++
			sum.overbooked += oneIf(card.Overbooked())
			sum.usableMiB += float64(card.UsableMiB)
			sum.bookedMiB += float64(card.Booked.MemoryMiB)
			sum.bookedMilli += float64(card.Booked.ComputeMilli)
			models[card.Model] = sum
		}
	}
	m.server.collectQuotas(gauge)
	gauge(leaderDesc, oneIf(m.server.fence.term.Load().active()))
	gauge(waitingDesc, float64(m.server.allocator.Waiting()))
	gauge(holdsDesc, holds)
	m.server.collectAutoscaling(gauge)
	gauge(reservationsDesc, reservations)
	for model, sum := range models {
		gauge(cardsDesc, sum.cards, model)
		gauge(overbookedDesc, sum.overbooked, model)
		gauge(usableMemoryDesc, sum.usableMiB*share.MiB, model)
		gauge(bookedMemoryDesc, sum.bookedMiB*share.MiB, model)
		gauge(bookedComputeDesc, sum.bookedMilli/share.WholeCompute, model)
	}
}

func oneIf(condition bool) float64 {
	if condition {
		return 1
	}
	return 0
}
