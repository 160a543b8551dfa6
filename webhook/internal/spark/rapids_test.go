package spark

import (
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

func TestRAPIDSSettingsAreLeftAloneAndChecked(t *testing.T) {
	const prefix = "spark.rapids.memory.gpu."
	for _, tc := range []struct {
		name, share, set, want string
		warnings               []string
	}{
		{name: "a fraction is left to the pod", share: `gpu: "0.2"`, want: `{}`},
		{name: "so are bytes", share: `memory: 4Gi`, want: `{}`},
		{name: "a whole card takes any setting", share: `gpu: "1"`, set: `allocFraction: "0.5"`, want: `{allocFraction: "0.5"}`},
		{name: "a maximum", share: `gpu: "0.2"`, set: `maxAllocFraction: "0.2"`, want: `{maxAllocFraction: "0.2"}`, warnings: []string{"its enforcement level"}},
		{name: "a minimum", share: `gpu: "0.2"`, set: `minAllocFraction: "0.1"`, want: `{minAllocFraction: "0.1"}`, warnings: []string{"its enforcement level"}},
		{name: "no minimum", share: `gpu: "0.2"`, set: `minAllocFraction: "0"`, want: `{minAllocFraction: "0"}`},
		{name: "no number", share: `gpu: "0.2"`, set: `allocFraction: half`, want: `{allocFraction: half}`, warnings: []string{"write a number from 0 to 1"}},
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

func TestAFractionThatAnEarlierReleaseWroteGoesWithTheNextChange(t *testing.T) {
	old := manifest(t, kubeflow+`{sparkConf: {spark.plugins: `+rapidsPlugin+`, `+allocFraction+`: "0.2"}, executor: {annotations: {gpuslice.dev/gpu: "0.2"}}}`)
	document{root: old}.annotate(recordAnnotation, `{"version":1,"after":{"sparkConf":{"`+allocFraction+`":"0.2"}}}`)
	changed := clone(old)
	nestedMap(changed, "spec")["image"] = "newer"
	stored, _ := submit(t, "{}", changed, old)
	if diff := cmp.Diff(map[string]string{"spark.plugins": rapidsPlugin}, stringsOf(nestedMap(stored, "spec", "sparkConf"))); diff != "" {
		t.Errorf("sparkConf (-want +got):\n%s", diff)
	}
}
