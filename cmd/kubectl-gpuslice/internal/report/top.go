// Package report turns a snapshot of the cluster into what `top` and `why` say.
// The JSON names of its types are the commands' -o json formats.
package report

import (
	"cmp"
	"fmt"
	"io"
	"strings"
	"unicode"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/cli-runtime/pkg/printers"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/cmd/kubectl-gpuslice/internal/cluster"
)

// Top sets what is booked against what is used.
type Top struct {
	Cards      []CardRow      `json:"cards,omitzero"`
	Shares     []ShareRow     `json:"shares,omitzero"`
	Namespaces []NamespaceRow `json:"namespaces,omitzero"`
	Quotas     []QuotaRow     `json:"quotas,omitzero"`
}

// CardRow is one card.
type CardRow struct {
	Node             string          `json:"node"`
	Index            int32           `json:"index"`
	UUID             string          `json:"uuid"`
	Model            string          `json:"model"`
	State            string          `json:"state"`
	Levels           v1alpha1.Levels `json:"levels"`
	Pods             int             `json:"pods"`
	UsableMemoryMiB  int64           `json:"usableMemoryMiB"`
	ForeignMemoryMiB int64           `json:"foreignMemoryMiB,omitempty"`
	Booked           share.Use       `json:"booked"`
	// Used is absent where the agent didn't answer.
	Used *cluster.Reading `json:"used,omitempty"`
}

// ShareRow is one container on one of its cards.
type ShareRow struct {
	Namespace string           `json:"namespace"`
	Pod       string           `json:"pod"`
	Container string           `json:"container"`
	Node      string           `json:"node"`
	UUID      string           `json:"uuid"`
	Booked    share.Use        `json:"booked"`
	Used      *cluster.Reading `json:"used,omitempty"`
	// Recorded is absent until the agent has written it.
	Recorded *Recorded `json:"recorded,omitempty"`
	// IdleSeconds is how long the pod has been idle: 0 if it is not, and absent if that is unknown.
	IdleSeconds *int64 `json:"idleSeconds,omitempty"`
	// Suggested is a smaller share that would do.
	Suggested *share.Use `json:"suggested,omitempty"`
	// Resize is the pod's latest, if it has had one.
	Resize *Resize `json:"resize,omitempty"`
	// Card is absent where the card is no longer published.
	Card *CardFacts `json:"card,omitempty"`
}

// CardFacts is what a share's owner needs to know of its card.
type CardFacts struct {
	Index   int32           `json:"index"`
	Model   string          `json:"model"`
	State   string          `json:"state"`
	Levels  v1alpha1.Levels `json:"levels"`
	Message string          `json:"message,omitempty"`
}

// Cards lists every card.
func Cards(s *cluster.Snapshot) []CardRow {
	rows := []CardRow{}
	for _, c := range s.Cards() {
		rows = append(rows, CardRow{
			Node: c.Node, Index: c.Index, UUID: c.UUID, Model: c.Model, State: cmp.Or(c.Withheld, string(c.State)), Levels: c.Levels, Pods: c.Pods,
			UsableMemoryMiB: c.UsableMemoryMiB, ForeignMemoryMiB: c.ForeignMemoryMiB, Booked: c.Booked, Used: s.Usage[cluster.Subject{UUID: c.UUID}],
		})
	}
	return rows
}

// Shares lists the shares of the given pods.
func Shares(s *cluster.Snapshot, pods []corev1.Pod) []ShareRow {
	facts := map[string]*CardFacts{}
	for _, node := range s.GPUNodes {
		for _, c := range node.Status.Cards {
			facts[c.UUID] = &CardFacts{Index: c.Index, Model: c.Model, State: string(c.State), Levels: c.Levels, Message: c.Message}
		}
	}
	rows := []ShareRow{}
	for i := range pods {
		pod := &pods[i]
		for _, container := range cluster.Allocation(pod).Containers {
			for _, grant := range container.Cards {
				subject := cluster.Subject{Namespace: pod.Namespace, Pod: pod.Name, Container: container.Name, UUID: grant.UUID}
				rows = append(rows, ShareRow{
					Namespace: pod.Namespace, Pod: pod.Name, Container: container.Name, Node: pod.Spec.NodeName,
					UUID: grant.UUID, Booked: grant.Use, Used: containerReading(s.Usage, subject), Card: facts[grant.UUID],
					Recorded: recorded(pod, container.Name, grant.UUID), IdleSeconds: idleSeconds(pod, s.Now), Resize: ResizeOf(pod),
				})
			}
		}
	}
	return rows
}

// containerReading joins a container's use of one card with its counters, which are not by card.
func containerReading(usage cluster.Usage, subject cluster.Subject) *cluster.Reading {
	onCard := usage[subject]
	if onCard == nil {
		return nil
	}
	reading := *onCard
	subject.UUID = ""
	if counters := usage[subject]; counters != nil {
		reading.Kills, reading.Refusals, reading.ThrottledSeconds = counters.Kills, counters.Refusals, counters.ThrottledSeconds
	}
	return &reading
}

// Print writes the tables that have rows.
func (t Top) Print(out io.Writer) {
	gap := ""
	table := func(rows int, write func()) {
		if rows > 0 {
			fmt.Fprint(out, gap)
			write()
			gap = "\n"
		}
	}
	table(len(t.Cards), func() { printCards(out, t.Cards) })
	table(len(t.Shares), func() { printShares(out, t.Shares) })
	resized := resizedPods(t.Shares)
	table(len(resized), func() { printResizes(out, resized) })
	table(len(t.Namespaces), func() { printNamespaces(out, t.Namespaces) })
	table(len(t.Quotas), func() { printQuotas(out, t.Quotas) })
}

func printCards(out io.Writer, rows []CardRow) {
	w := printers.GetNewTabWriter(out)
	row(w, "NODE", "CARD", "MODEL", "STATE", "PODS", "MEMORY", "USED/BOOKED/USABLE", "COMPUTE", "USED/BOOKED", "LEVEL")
	for _, c := range rows {
		f, state := c.figures(), c.State
		if c.ForeignMemoryMiB > 0 {
			state += fmt.Sprintf(", %d MiB foreign", c.ForeignMemoryMiB)
		}
		row(w, c.Node, fmt.Sprint(c.Index), c.Model, state, fmt.Sprint(c.Pods),
			bar(f.memoryMiB, f.bookedMiB, c.UsableMemoryMiB), fmt.Sprintf("%s/%d/%d MiB", figure(f.memoryMiB, ""), f.bookedMiB, c.UsableMemoryMiB),
			bar(f.computePercent, c.Booked.ComputeMilli/10, 100), figure(f.computePercent, "")+"/"+percent(c.Booked.ComputeMilli), string(c.Levels.Memory))
	}
	_ = w.Flush()
}

func printShares(out io.Writer, rows []ShareRow) {
	w := printers.GetNewTabWriter(out)
	row(w, "NAMESPACE", "POD", "CONTAINER", "NODE", "CARD", "MEMORY", "USED/LIMIT", "COMPUTE", "KILLS", "THROTTLED", "REFUSED", "PEAK", "IDLE", "SUGGESTED")
	for _, s := range rows {
		f, card, suggested := s.figures(), s.UUID, "-"
		if s.Card != nil {
			card = fmt.Sprint(s.Card.Index)
		}
		if s.Suggested != nil {
			suggested = fmt.Sprintf("%d MiB, %s", s.Suggested.MemoryMiB, percent(s.Suggested.ComputeMilli))
		}
		row(w, s.Namespace, s.Pod, s.Container, s.Node, card,
			bar(f.memoryMiB, f.bookedMiB, f.bookedMiB), figure(f.memoryMiB, "")+"/"+figure(f.bookedMiB, " MiB"),
			figure(f.computePercent, "")+"/"+percent(s.Booked.ComputeMilli), figure(f.kills, ""), figure(f.throttledSeconds, "s"), figure(f.refusals, ""),
			figure(f.peakMiB, " MiB"), idleTime(f.idle), suggested)
	}
	_ = w.Flush()
}

func percent(milli int64) string { return fmt.Sprintf("%g%%", float64(milli)/10) }

const barWidth = 12

// bar draws what is used as █, the rest of what is booked as ░, and what is free as ·.
func bar(used, booked, whole int64) string {
	cells := func(n int64) int {
		if n <= 0 || whole <= 0 {
			return 0
		}
		return int(min(max((n*barWidth+whole/2)/whole, 1), barWidth))
	}
	full, held := cells(used), max(cells(used), cells(booked))
	return strings.Repeat("█", full) + strings.Repeat("░", held-full) + strings.Repeat("·", barWidth-held)
}

func row(w io.Writer, cells ...string) {
	for i := range cells {
		cells[i] = Printable(cells[i])
	}
	fmt.Fprintln(w, strings.Join(cells, "\t"))
}

// Printable makes text from the cluster safe for one line of a terminal.
func Printable(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsControl(r) {
			return ' '
		}
		return r
	}, text)
}
