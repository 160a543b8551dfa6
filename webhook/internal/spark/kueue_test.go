package spark

import "testing"

func TestAQueuedApplicationIsToldOfTheSpellingThatKueueCounts(t *testing.T) {
	for executor, warnings := range map[string][]string{
		halfCard: {"ask for it only in spec.executor.gpu, as in {name: gpuslice.dev/compute"},
		"gpu: {name: gpuslice.dev/compute, quantity: 25}": nil,
	} {
		_, response := submit(t, "{}", manifest(t, `{apiVersion: sparkoperator.k8s.io/v1beta2, kind: SparkApplication,
			metadata: {name: app, labels: {kueue.x-k8s.io/queue-name: team}}, spec: {executor: {`+executor+`}}}`), nil)
		if len(response.Refusals) > 0 {
			t.Fatal(response.Refusals)
		}
		expectMessages(t, response.Warnings, warnings)
	}
}
