package spark

import (
	"errors"
	"flag"
	"strings"
	"testing"

	jsonpatch "github.com/evanphx/json-patch/v5"
	corev1 "k8s.io/api/core/v1"
	"pgregory.net/rapid"
)

// TestMain makes the property tests repeatable and quick, unless flags say otherwise.
func TestMain(m *testing.M) {
	if err := errors.Join(flag.Set("rapid.seed", "1"), flag.Set("rapid.checks", "40")); err != nil {
		panic(err)
	}
	m.Run()
}

// anySpec draws the spec of a kubeflow application that admission accepts.
func anySpec(t *rapid.T) string {
	oneOf := func(choices ...string) string { return rapid.SampledFrom(append(choices, "")).Draw(t, "field") }
	mapping := func(fields ...string) string {
		return "{" + strings.Join(strings.FieldsFunc(strings.Join(fields, "\n"), func(r rune) bool { return r == '\n' }), ", ") + "}"
	}
	role := func(name roleName) string {
		return string(name) + ": " + mapping(
			oneOf(oneGPU),
			oneOf(halfCard, "annotations: {gpuslice.dev/memory: 2Gi}"),
			oneOf("env: [{name: A, value: a}]", "env: [{name: A, value: b}, {name: B}]"),
			oneOf("tolerations: [{key: a}]", "tolerations: [{key: b}, "+gpuToleration+"]"),
			oneOf(requiring(onHost)),
			oneOf("nodeSelector: {a: b}"),
			oneOf("sidecars: [{name: log, image: a}]", "sidecars: [{name: log, image: b}]"),
			oneOf(
				"template: {spec: {containers: [{name: "+name.container()+", env: [{name: B}]}]}}",
				"template: {metadata: {labels: {a: b}}, spec: {tolerations: [{key: a}], "+requiring("{key: zone, operator: Exists}")+"}}",
				"template: {spec: {schedulerName: default-scheduler, containers: [{name: own}], nodeSelector: {a: c}}}",
			),
		)
	}
	return mapping(role(driver), role(executor), oneOf(
		"sparkConf: {spark.plugins: "+rapidsPlugin+"}", "sparkConf: {spark.kubernetes.executor.podTemplateFile: /t.yaml}"))
}

func anyApplication(t *rapid.T, spec string) object {
	if rapid.Bool().Draw(t, "scheduled") {
		return manifest(t, scheduled+"{template: "+spec+"}")
	}
	return manifest(t, kubeflow+spec)
}

// applyTo is kubectl apply: it merges a manifest into the stored object, less what the last one had and this one lacks.
func applyTo(t testingT, stored, last, next object) object {
	t.Helper()
	removals, err := jsonpatch.CreateMergePatch(encode(last), encode(next))
	if err != nil {
		t.Fatalf("%v", err)
	}
	merged := encode(stored)
	for _, patch := range [][]byte{removals, encode(withLastApplied(next))} {
		if merged, err = jsonpatch.MergePatch(merged, patch); err != nil {
			t.Fatalf("%v", err)
		}
	}
	return manifest(t, string(merged))
}

func withLastApplied(app object) object {
	annotated := clone(app)
	ensureMap(annotated, "metadata", "annotations")[corev1.LastAppliedConfigAnnotation] = string(encode(app))
	return annotated
}

const sizedHalves = `{spark: {driver: {gpu: "0.1"}, executor: {gpu: "0.5"}}, sidecars: [{name: log, requests: {cpu: 50m}}]}`

func TestUpdateThatLeavesTheUsersPartKeepsTheSpec(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		app := anyApplication(t, anySpec(t))
		stored := admitted(t, sizedHalves, withLastApplied(app), nil)
		labelled, stripped := clone(stored), clone(stored)
		ensureMap(labelled, "metadata", "labels")["team"] = "a"
		delete(nestedMap(stripped, "metadata"), "annotations")
		for how, update := range map[string]object{
			"a label": labelled, "losing the annotations": stripped, "an apply": applyTo(t, stored, app, app), "a replace": app,
		} {
			updated := admitted(t, quarters, update, stored)
			expectSame(t, "after "+how, nestedMap(stored, "spec"), nestedMap(updated, "spec"))
			expectSame(t, "after "+how+" and a replace", nestedMap(stored, "spec"), nestedMap(admitted(t, quarters, app, updated), "spec"))
		}
	})
}

func TestEditedApplicationComesOutAsIfNew(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		first, second := manifest(t, kubeflow+anySpec(t)), manifest(t, kubeflow+anySpec(t))
		nestedMap(second, "spec")["image"] = "new"
		stored := admitted(t, sizedHalves, withLastApplied(first), nil)
		want := nestedMap(admitted(t, quarters, second, nil), "spec")
		expectSame(t, "after a replace", want, nestedMap(admitted(t, quarters, second, stored), "spec"))
		expectSame(t, "after an apply", want, nestedMap(admitted(t, quarters, applyTo(t, stored, first, second), stored), "spec"))
	})
}

func TestRunOfAScheduledApplicationFollowsTheCurrentPolicy(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		spec := anySpec(t)
		parent := admitted(t, sizedHalves, manifest(t, scheduled+"{template: "+spec+"}"), nil)
		run := manifest(t, kubeflow+spec)
		want := nestedMap(admitted(t, quarters, run, nil), "spec")
		run["spec"] = nestedMap(parent, "spec", "template")
		expectSame(t, "the run", want, nestedMap(admitted(t, quarters, run, nil), "spec"))
	})
}

func TestEditInsideTheRewrittenTemplateStays(t *testing.T) {
	stored := admitted(t, halves, manifest(t, kubeflow+`{executor: {`+oneGPU+`, env: [{name: OLD}]}}`), nil)
	edited := clone(stored)
	delete(nestedMap(edited, "spec", "executor"), "env")
	spec := nestedMap(edited, "spec", "executor", "template", "spec")
	spec["tolerations"] = append(listOf(spec["tolerations"]), object{"key": "edit"})
	byName(listOf(spec["containers"]))[executor.container()]["workingDir"] = "/edit"

	updated, response := submit(t, halves, edited, stored)
	want := manifest(t, `{containers: [{name: spark-kubernetes-executor, workingDir: /edit, `+gpuLimit+`}],
  schedulerName: gpuslice, tolerations: [{key: edit}, `+gpuToleration+`], `+requiring(enabled)+`}`)
	expectSame(t, "template", want, nestedMap(updated, "spec", "executor", "template", "spec"))
	expectMessages(t, response.Warnings, []string{"spec.executor.env is gone"})
}

func TestSuspendingChangesNothingElse(t *testing.T) {
	app := manifest(t, kubeflow+`{timeToLiveSeconds: 60, executor: {`+oneGPU+`}}`)
	stored := admitted(t, halves, app, nil)
	want := clone(stored)
	for _, spec := range []object{nestedMap(app, "spec"), nestedMap(want, "spec")} {
		spec["suspend"] = true
		delete(spec, "timeToLiveSeconds")
	}
	expectSame(t, "application", want, admitted(t, quarters, app, stored))
}

func TestApplicationFromBeforeGpusliceIsNotRestarted(t *testing.T) {
	stored := manifest(t, kubeflow+`{batchScheduler: volcano, executor: {`+oneGPU+`}}`)
	expectSame(t, "application", stored, admitted(t, halves, stored, stored))
}

// This text stands on users' running applications. Every later release must read it.
func TestStoredRecordKeepsItsApplicationRunning(t *testing.T) {
	const record = `{"version":1,"before":{"executor":{"labels":{"a":"theirs"}}},"after":{"executor":{"labels":{"a":"ours"},"template":{"spec":{"schedulerName":"old"}}}}}`
	stored := manifest(t, kubeflow+`{executor: {`+oneGPU+`, labels: {a: ours}, template: {spec: {schedulerName: old}}}}`)
	ensureMap(stored, "metadata", "annotations")[recordAnnotation] = record
	original := manifest(t, kubeflow+`{executor: {`+oneGPU+`, labels: {a: theirs}}}`)
	expectSame(t, "application", stored, admitted(t, quarters, original, stored))
}

func TestRecordOfAnotherVersionIsNotTrusted(t *testing.T) {
	app := manifest(t, kubeflow+`{image: kept}`)
	ensureMap(app, "metadata", "annotations")[recordAnnotation] = `{"version":2,"after":{"image":"kept"}}`
	stored, response := submit(t, "{}", app, nil)
	expectSame(t, "spec", nestedMap(app, "spec"), nestedMap(stored, "spec"))
	expectMessages(t, response.Warnings, []string{"unreadable"})
}

func FuzzAnyApplicationIsAnswered(f *testing.F) {
	for _, spec := range []string{`{executor: {` + oneGPU + `, sidecars: [{name: log}], template: {spec: {containers: [{}]}}}}`, `{driver: 1, sparkConf: []}`} {
		app := manifest(f, kubeflow+spec)
		stored, _ := submit(f, halves, app, nil)
		f.Add(encode(app["spec"]), stringsOf(nestedMap(stored, "metadata", "annotations"))[recordAnnotation])
	}
	f.Fuzz(func(t *testing.T, spec []byte, record string) {
		app, err := kind{}.read([]byte(`{"apiVersion":"sparkoperator.k8s.io/v1beta2","kind":"SparkApplication","spec":` + string(spec) + `}`))
		if err != nil || kindOf(app.root) == nil {
			t.Skip()
		}
		app.annotate(recordAnnotation, record)
		if stored, response := submit(t, sizedHalves, app.root, nil); len(response.Refusals) == 0 {
			expectSame(t, "after an empty update", nestedMap(stored, "spec"), nestedMap(admitted(t, quarters, stored, stored), "spec"))
		}
	})
}
