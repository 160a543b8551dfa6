package share

import (
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
)

func TestSizesChangeOnlyWhatTheyName(t *testing.T) {
	quarter := Fraction{1, 4}
	limits := &Limits{Containers: []ContainerLimits{
		{Name: "part", Share: Share{Cards: 1, MemoryFraction: quarter, Compute: quarter}},
		{Name: "pair", Share: Share{Cards: 2, MemoryMiB: 3072}},
	}}
	for text, want := range map[string]string{
		`{"part":{"gpu":"0.5"}}`:                   "50% of a card",
		`{"part":{"memory":"6Gi"}}`:                "6144 MiB and 25% compute of a card",
		`{"part":{"compute":"60"}}`:                "25% memory and 60% compute of a card",
		`{"part":{"gpu":"1/2","memory":"1Gi"}}`:    "1024 MiB and 50% compute of a card",
		`{"pair":{"memory":"8Gi","compute":"50"}}`: "4096 MiB and 25% compute of each of 2 cards",
		`{"pair":{"gpu":"2"}}`:                     "100% of each of 2 cards",
		`{"part":{"gpu":"2"}}`:                     "a resize keeps the container's 1 card(s)",
		`{"part":{"gpu":"0"}}`:                     "a resize keeps the container's 1 card(s)",
		`{"part":{"gpu":"0.2"}}`:                   "20% of a card is less than its original request of 25% of a card",
		`{"part":{"compute":"0"}}`:                 "is less than its original request",
		`{"pair":{"memory":"5Gi"}}`:                "2560 MiB of each of 2 cards is less than its original request",
		`{"part":{"compute":"101"}}`:               `compute is "101": write a whole percent of one card, at most 100`,
		`{"part":{"memory":"6"}}`:                  "write the unit",
		`{"part":{}}`:                              "give gpu, memory or compute",
		`{"other":{"gpu":"1"}}`:                    `no container "other" with a share`,
		`{"part":{"gpu":0.5}}`:                     "in quotes",
		`{"part":{"cards":"2"}}`:                   "gpu, memory or compute",
		`6Gi`:                                      `as in {"main":{"memory":"6Gi"}}`,
		strings.Repeat(" ", 3000):                  "at most 2048 bytes",
	} {
		var shares []ContainerLimits
		sizes, err := SizesOf(map[string]string{ResizeAnnotation: text})
		if err == nil {
			shares, err = sizes.Shares(limits)
		}
		if err != nil && !strings.Contains(err.Error(), want) || err == nil && shares[0].String() != want {
			t.Errorf("%.50s: got %v and the error %v, want %q", text, shares, err, want)
		}
	}
}

// These texts stand on users' running pods. A reader that knows neither target nor revision must find all that is booked in cards.
func TestStoredResizesOpenWhole(t *testing.T) {
	const (
		limits = `{"version":1,"containers":[{"name":"a","cards":1,"memoryMiB":3072}],` +
			`"resize":{"subject":"a to memory 4Gi and compute 50","containers":[{"name":"a","cards":1,"memoryMiB":4096,"compute":"1/2"}],"ceiling":{"memoryMiB":8192}}}`
		before  = `{"version":1,"containers":[{"name":"a","cards":[{"uuid":"u","memoryMiB":6144}]}],"revision":2}`
		during  = `{"version":1,"containers":[{"name":"a","cards":[{"uuid":"u","memoryMiB":6144,"computeMilli":500}],"target":[{"uuid":"u","memoryMiB":4096,"computeMilli":500}]}],"revision":3}`
		after   = `{"version":1,"containers":[{"name":"a","cards":[{"uuid":"u","memoryMiB":4096,"computeMilli":500}]}],"revision":4}`
		dropped = `{"version":1,"containers":[{"name":"a","cards":[{"uuid":"u","memoryMiB":6144,"computeMilli":500}]}],"revision":4}`
	)
	l, err := LimitsOf(map[string]string{LimitsAnnotation: limits})
	if err != nil || l.Resized("a") != (Share{Cards: 1, MemoryMiB: 4096, Compute: Fraction{1, 2}}) {
		t.Fatalf("read %+v, %v", l, err)
	}
	if text, err := l.Encode(); text != limits {
		t.Errorf("encoded as %s, %v", text, err)
	}
	first, err := AllocationOf(map[string]string{AllocationAnnotation: before})
	if err != nil {
		t.Fatal(err)
	}
	next := first.Toward(map[string][]Grant{"a": {{"u", Use{4096, 500}}}})
	var got []string
	for _, a := range []Allocation{*first, next.InForce(ResizeStatus{Reason: ResizeInUse}), next.InForce(ResizeStatus{Reason: ResizeDone}), next.Withdrawn()} {
		text, _ := a.Encode()
		got = append(got, text)
	}
	if diff := cmp.Diff([]string{before, during, after, dropped}, got); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
	if _, err := AllocationOf(map[string]string{AllocationAnnotation: strings.Replace(during, "4096", "8192", 1)}); err == nil {
		t.Error("a target past the booking was read")
	}
}

func TestAResizesConditionNamesItsSubject(t *testing.T) {
	subject := ResizeSubject(map[string]string{ResizeAnnotation: `{"b":{"gpu":"1: 2"},"a":{"compute":"5","memory":"6Gi"}}`})
	want := ResizeStatus{Subject: "a to memory 6Gi and compute 5, b to gpu 1 2", Reason: ResizeInfeasible, Detail: "one: two"}
	pod := &corev1.Pod{Status: corev1.PodStatus{Conditions: []corev1.PodCondition{ResizeStatus{subject, want.Reason, want.Detail}.Condition()}}}
	if got := ResizeStatusOf(pod); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
}
