package spark

import (
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

func TestRAPIDSPoolIsSizedToTheShare(t *testing.T) {
	const prefix = "spark.rapids.memory.gpu."
	for _, tc := range []struct {
		name, share, set, want string
		warnings               []string
	}{
		{name: "unset", share: `gpu: "0.2"`, want: `{allocFraction: "0.2", maxAllocFraction: "0.2", minAllocFraction: "0"}`},
		{name: "a third rounds down", share: `gpu: 1/3`, want: `{allocFraction: "0.3333", maxAllocFraction: "0.3333", minAllocFraction: "0"}`},
		{name: "a whole card keeps the defaults", share: `gpu: "1"`, want: `{}`},
		{name: "bytes are left to the pod", share: `memory: 4Gi`, want: `{}`},
		{
			name: "a smaller maximum bounds the rest", share: `gpu: "0.5"`, set: `maxAllocFraction: "0.3"`,
			want: `{allocFraction: "0.3", maxAllocFraction: "0.3", minAllocFraction: "0"}`,
		},
		{
			name: "a larger maximum", share: `gpu: "0.2"`, set: `maxAllocFraction: "0.9"`,
			want: `{allocFraction: "0.2", maxAllocFraction: "0.9", minAllocFraction: "0"}`, warnings: []string{"be killed: write at most 0.2"},
		},
		{
			name: "a larger pool", share: `gpu: "0.2"`, set: `allocFraction: "0.5"`,
			want: `{allocFraction: "0.5", maxAllocFraction: "0.2", minAllocFraction: "0"}`, warnings: []string{"refuse to start on an empty card"},
		},
		{
			name: "a minimum that a full card cannot meet", share: `gpu: "0.2"`, set: `minAllocFraction: "0.1"`,
			want: `{allocFraction: "0.2", maxAllocFraction: "0.2", minAllocFraction: "0.1"}`, warnings: []string{"refuse to start on a shared card"},
		},
		{
			name: "no number", share: `gpu: "0.2"`, set: `allocFraction: half`,
			want: `{allocFraction: half, maxAllocFraction: "0.2", minAllocFraction: "0"}`, warnings: []string{"write a number from 0 to 1"},
		},
		{name: "a fraction beside bytes", share: `memory: 4Gi`, set: `allocFraction: "0.5"`, want: `{allocFraction: "0.5"}`, warnings: []string{"depends on the card"}},
		{name: "under the default reserve", share: `memory: 512Mi`, want: `{}`, warnings: []string{"reserve of 640 MiB"}},
		{name: "under the user's reserve", share: `memory: 2Gi`, set: `reserve: 2g`, want: `{reserve: 2g}`, warnings: []string{"reserve of 2048 MiB"}},
		{name: "no pool", share: `memory: 4Gi`, set: `pool: NONE`, want: `{pool: NONE}`, warnings: []string{"nothing keeps an executor inside"}},
		{name: "several cards", share: `cards: "2"`, want: `{}`, warnings: []string{"one card an executor"}},
	} {
		t.Run(tc.name, func(t *testing.T) {
			conf := "spark.plugins: " + rapidsPlugin
			if tc.set != "" {
				conf += ", " + prefix + tc.set
			}
			stored, response := submit(t, "{}", manifest(t, kubeflow+`{sparkConf: {`+conf+`}, executor: {annotations: {gpuslice.dev/`+tc.share+`}}}`), nil)
			got := map[string]string{}
			for key, value := range stringsOf(nestedMap(stored, "spec", "sparkConf")) {
				if short, ok := strings.CutPrefix(key, prefix); ok {
					got[short] = value
				}
			}
			if diff := cmp.Diff(parse[map[string]string](t, tc.want), got); diff != "" {
				t.Errorf("settings (-want +got):\n%s", diff)
			}
			expectMessages(t, append(response.Warnings, refusals(response)...), tc.warnings)
		})
	}
}
