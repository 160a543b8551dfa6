package webhook

import (
	"encoding/json"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuslice/gpuslice/api/share"
)

func TestExplainPatchesAManifestThatOmitsMetadataOrResources(t *testing.T) {
	const policy = "{apiVersion: gpuslice.dev/v1alpha1, kind: GPUPolicy, metadata: {name: p}, spec: {sidecars: [{name: main, requests: {cpu: 1}}]}}\n---\n"
	for _, fields := range []string{
		"spec: {containers: [{name: main}]}",
		"metadata: null, spec: {containers: [{name: main, resources: null}]}",
		"metadata: {annotations: null}, spec: {containers: [{name: main, resources: {requests: null}}]}",
		"metadata: {}, spec: {containers: [{name: main, resources: {}}]}",
	} {
		explanations, err := Explain("", File{Name: "pod.yaml", Content: strings.NewReader(policy + "{apiVersion: v1, kind: Pod, " + fields + "}")})
		if err != nil {
			t.Errorf("%s: %v", fields, err)
			continue
		}
		var pod corev1.Pod
		must(0, json.Unmarshal(explanations[0].After, &pod))
		if pod.Spec.Containers[0].Resources.Requests.Cpu().Value() != 1 || pod.Annotations[share.ChangesAnnotation] == "" {
			t.Errorf("%s\nbecame %s", fields, explanations[0].After)
		}
	}
}
