package main

import (
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuslice/gpuslice/api/share"
)

func TestResizeFlagsAreLaidOverEarlierSizes(t *testing.T) {
	const one, two = `{"name":"a","cards":1,"memoryMiB":1}`, `,{"name":"b","cards":1,"memoryMiB":1}`
	for name, tc := range map[string]struct {
		containers, earlier string
		options             resizeOptions
		want                string
	}{
		"the only share":         {one, "", resizeOptions{size: share.Size{Memory: "6Gi"}}, `{"a":{"memory":"6Gi"}}`},
		"memory keeps compute":   {one, `{"a":{"memory":"4Gi","compute":"5"}}`, resizeOptions{size: share.Size{Memory: "6Gi"}}, `{"a":{"memory":"6Gi","compute":"5"}}`},
		"a part replaces both":   {one, `{"a":{"memory":"4Gi","compute":"5"}}`, resizeOptions{size: share.Size{GPU: "0.5"}}, `{"a":{"gpu":"0.5"}}`},
		"one of two goes back":   {one + two, `{"a":{"gpu":"1"},"b":{"gpu":"1"}}`, resizeOptions{reset: true, container: "a"}, `{"b":{"gpu":"1"}}`},
		"all go back":            {one + two, `{"a":{"gpu":"1"}}`, resizeOptions{reset: true}, "null"},
		"two shares, none named": {one + two, "", resizeOptions{size: share.Size{GPU: "1"}}, "containers that have a share: a, b"},
	} {
		pod := &corev1.Pod{}
		pod.Annotations = map[string]string{share.LimitsAnnotation: `{"version":1,"containers":[` + tc.containers + "]}", share.ResizeAnnotation: tc.earlier}
		if sizes, err := tc.options.sizes(pod); err == nil && sizes.Encode() != tc.want || err != nil && !strings.Contains(err.Error(), tc.want) {
			t.Errorf("%s: got %s and the error %v, want %s", name, sizes.Encode(), err, tc.want)
		}
	}
}
