package extender

import (
	"errors"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/extender/internal/ledger"
)

const metricPrefix = "gpuslice_extender_"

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

// metrics reads its gauges from the ledger at each scrape, so no series outlives its object.
type metrics struct {
	books    *ledger.Ledger
	baton    *baton
	requests *prometheus.HistogramVec
	binds    *prometheus.CounterVec
	calls    *prometheus.CounterVec
}

func newMetrics(books *ledger.Ledger, baton *baton) *metrics {
	m := &metrics{
		books: books,
		baton: baton,
		requests: prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name:    metricPrefix + "request_duration_seconds",
			Help:    "Time to read and answer a request of the scheduler.",
			Buckets: []float64{.00025, .0005, .001, .002, .003, .004, .005, .01, .025, .05, .1, .5, 1, 5, 25},
		}, []string{"verb"}),
		binds: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: metricPrefix + "binds_total",
			Help: "Requests to bind, by result: bound, refused for lack of room, or failed.",
		}, []string{"result"}),
		calls: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: metricPrefix + "calls_total",
			Help: "Changes made to waiting pods, by kind: wake, withdraw, preempt or settle.",
		}, []string{"kind"}),
	}
	for _, result := range []string{"bound", "refused", "failed"} {
		m.binds.WithLabelValues(result)
	}
	for _, kind := range []ledger.CallKind{ledger.Wake, ledger.Withdraw, ledger.Preempt, ledger.Settle} {
		m.calls.WithLabelValues(string(kind))
	}
	return m
}

func (m *metrics) countBind(err error) {
	result := "bound"
	if errors.Is(err, ledger.ErrNoRoom) {
		result = "refused"
	} else if err != nil {
		result = "failed"
	}
	m.binds.WithLabelValues(result).Inc()
}

func (m *metrics) Describe(out chan<- *prometheus.Desc) {
	m.requests.Describe(out)
	m.binds.Describe(out)
	m.calls.Describe(out)
	for _, desc := range []*prometheus.Desc{
		leaderDesc, waitingDesc, holdsDesc, reservationsDesc,
		cardsDesc, overbookedDesc, usableMemoryDesc, bookedMemoryDesc, bookedComputeDesc,
	} {
		out <- desc
	}
}

func (m *metrics) Collect(out chan<- prometheus.Metric) {
	m.requests.Collect(out)
	m.binds.Collect(out)
	m.calls.Collect(out)
	gauge := func(desc *prometheus.Desc, value float64, labels ...string) {
		out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, value, labels...)
	}
	var leading float64
	if m.baton.held.Load() != nil {
		leading = 1
	}
	gauge(leaderDesc, leading)
	totals := m.books.Totals()
	gauge(waitingDesc, float64(totals.Waiting))
	gauge(holdsDesc, float64(totals.Holds))
	gauge(reservationsDesc, float64(totals.Reservations))
	for model, sum := range totals.Models {
		gauge(cardsDesc, float64(sum.Cards), model)
		gauge(overbookedDesc, float64(sum.Overbooked), model)
		gauge(usableMemoryDesc, float64(sum.UsableMiB)*share.MiB, model)
		gauge(bookedMemoryDesc, float64(sum.Booked.MemoryMiB)*share.MiB, model)
		gauge(bookedComputeDesc, float64(sum.Booked.ComputeMilli)/share.WholeCompute, model)
	}
}
