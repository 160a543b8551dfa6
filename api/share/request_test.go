package share

import (
	"errors"
	"fmt"
	"strings"
	"testing"
)

func TestRequestMeans(t *testing.T) {
	for _, tc := range []struct {
		request Request
		want    Share
	}{
		{Request{}, Share{}},
		{Request{GPU: "0.25"}, Share{Cards: 1, MemoryFraction: Fraction{1, 4}, Compute: Fraction{1, 4}}},
		{Request{GPU: " 25% "}, Share{Cards: 1, MemoryFraction: Fraction{1, 4}, Compute: Fraction{1, 4}}},
		{Request{GPU: "010/030"}, Share{Cards: 1, MemoryFraction: Fraction{1, 3}, Compute: Fraction{1, 3}}},
		{Request{GPU: ".01"}, Share{Cards: 1, MemoryFraction: onePercent, Compute: onePercent}},
		{Request{GPU: "0.3333333333333333"}, Share{Cards: 1, MemoryFraction: Fraction{333333333, 1e9}, Compute: Fraction{333333333, 1e9}}},
		{Request{GPU: "0.5", Cards: "3"}, Share{Cards: 3, MemoryFraction: Fraction{1, 2}, Compute: Fraction{1, 2}}},
		{Request{GPU: "0.5", Compute: "50"}, Share{Cards: 1, MemoryFraction: Fraction{1, 2}, Compute: Fraction{1, 2}}},
		{Request{GPU: "2"}, Share{Cards: 2, MemoryFraction: wholeCard, Compute: wholeCard}},
		{Request{GPU: "100%", Cards: "2"}, Share{Cards: 2, MemoryFraction: wholeCard, Compute: wholeCard}},
		{Request{Cards: "2"}, Share{Cards: 2, MemoryFraction: wholeCard, Compute: wholeCard}},
		{Request{Memory: "16Gi"}, Share{Cards: 1, MemoryMiB: 16384}},
		{Request{Memory: "1G"}, Share{Cards: 1, MemoryMiB: 954}},
		{Request{Memory: "8Gi", Compute: "0"}, Share{Cards: 1, MemoryMiB: 8192}},
		{Request{Memory: "8Gi", Compute: "100"}, Share{Cards: 1, MemoryMiB: 8192, Compute: wholeCard}},
		{Request{Memory: "10Gi", Compute: "50", Cards: "3"}, Share{Cards: 3, MemoryMiB: 3414, Compute: Fraction{1, 6}}},
		{Request{Compute: "1k", Cards: "20"}, Share{Cards: 20, MemoryFraction: Fraction{1, 2}, Compute: Fraction{1, 2}}},
		{Request{GPU: "0"}, Share{}},
		{Request{Compute: "0"}, Share{}},
		{Request{Cards: "0"}, Share{}},
	} {
		if got, err := tc.request.Share(); got != tc.want || err != nil {
			t.Errorf("%+v means %+v (%v), want %+v", tc.request, got, err, tc.want)
		}
	}
}

func TestUnclearRequestNamesTheFieldAndTheFix(t *testing.T) {
	for _, tc := range []struct {
		request  Request
		key, fix string
	}{
		{Request{GPU: "1.5"}, "gpu", "a whole number"},
		{Request{GPU: "200%"}, "gpu", "a whole number"},
		{Request{GPU: "0.009"}, "gpu", "at least 1%"},
		{Request{GPU: "0.0000000000001"}, "gpu", "at least 1%"},
		{Request{GPU: "0,25"}, "gpu", `"0.25"`},
		{Request{GPU: "-0.5"}, "gpu", `"0.25"`},
		{Request{GPU: "1/0"}, "gpu", `"0.25"`},
		{Request{GPU: "1e999999999"}, "gpu", `"0.25"`},
		{Request{GPU: "65"}, "gpu", "at most 64"},
		{Request{GPU: "2", Cards: "3"}, "gpu", "make the two agree"},
		{Request{GPU: "0", Cards: "1"}, "gpu", "make the two agree"},
		{Request{GPU: "0.25", Memory: "4Gi"}, "gpu", "keep one"},
		{Request{Memory: "16384"}, "memory", "write the unit"},
		{Request{Memory: "0"}, "memory", "at least 1Mi"},
		{Request{Memory: "-1"}, "memory", "at least 1Mi"},
		{Request{Memory: "8GB"}, "memory", "8Gi"},
		{Request{Memory: "1e-999999999"}, "memory", "8Gi"},
		{Request{Memory: strings.Repeat("9", 1<<20)}, "memory", "8Gi"},
		{Request{Memory: "9Ei"}, "memory", "more than any card"},
		{Request{Compute: "0.25"}, "compute", "whole percent"},
		{Request{Compute: "101"}, "compute", "at most 100"},
		{Request{Compute: "1", Cards: "2"}, "compute", "at least 2"},
		{Request{Compute: "0", Cards: "2"}, "compute", "contradicts"},
		{Request{Cards: "500m"}, "cards", "whole number"},
		{Request{Cards: "0", Memory: "1Gi"}, "cards", "contradicts"},
	} {
		_, err := tc.request.Share()
		unclear, ok := errors.AsType[*RequestError](err)
		if !ok || unclear.Key != "gpuslice.dev/"+tc.key || !strings.Contains(unclear.Fix, tc.fix) {
			t.Errorf("%.80v: got %.200v, want an error on %s that says %q", tc.request, err, tc.key, tc.fix)
		}
	}
}

func FuzzRequest(f *testing.F) {
	f.Add("1/3", "", "", "2")
	f.Add("12.5%", "", "25", "2")
	f.Add("", "1.5Gi", "50%", "3")
	f.Add("2", "1e99", "1k", "0")
	f.Fuzz(func(t *testing.T, gpu, memory, compute, cards string) {
		s, err := Request{GPU: gpu, Memory: memory, Compute: compute, Cards: cards}.Share()
		if _, named := errors.AsType[*RequestError](err); err != nil && !named {
			t.Fatalf("the error names no field: %v", err)
		}
		if s == (Share{}) {
			return
		}
		if invalid := s.validate(); invalid != nil || err != nil {
			t.Fatalf("got %+v and %v: %v", s, err, invalid)
		}
		if !s.Compute.IsZero() && onePercent.Exceeds(s.Compute) || len(s.Resources()) == 0 {
			t.Fatalf("%+v would count for nothing on a node", s)
		}
	})
}

func FuzzLimits(f *testing.F) {
	f.Add(`{"version":1,"containers":[{"name":"a","cards":2,"memoryFraction":"1/3","compute":"1/3"}],"models":["T4"],"ceiling":{"memoryMiB":5}}`)
	f.Add(`{"version":1,"containers":[{"name":"a","cards":1,"memoryMiB":9}],"enforcement":{"memory":"Warn"}}`)
	fuzzRecord[Limits](f)
}

func FuzzAllocation(f *testing.F) {
	f.Add(`{"version":1,"containers":[{"name":"a","cards":[{"uuid":"GPU-1","memoryMiB":3727,"computeMilli":250}]}]}`)
	fuzzRecord[Allocation](f)
}

// fuzzRecord checks that whatever can be read can be written, and reads back the same.
func fuzzRecord[R record](f *testing.F) {
	f.Add(`{"version":2}`)
	f.Fuzz(func(t *testing.T, text string) {
		first, err := parse[R]([]byte(text))
		if err != nil {
			return
		}
		written, err := encode(*first)
		if err != nil {
			t.Fatalf("read %+v, which cannot be written: %v", first, err)
		}
		second, err := parse[R]([]byte(written))
		if err != nil {
			t.Fatalf("wrote %s, which cannot be read: %v", written, err)
		}
		// Printed, an empty list and a missing one are alike.
		if fmt.Sprintf("%+v", first) != fmt.Sprintf("%+v", second) {
			t.Fatalf("%+v came back as %+v", first, second)
		}
	})
}
