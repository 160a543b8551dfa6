package spark

import (
	"fmt"
	"maps"
	"slices"

	"gomodules.xyz/jsonpatch/v2"
	corev1 "k8s.io/api/core/v1"
	utiljson "k8s.io/apimachinery/pkg/util/json"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/webhook/internal/admit"
	"github.com/gpuslice/gpuslice/webhook/internal/mutate"
)

const (
	recordAnnotation = "gpuslice.dev/spark-rewrite"
	// recordConf holds a scheduled application's record. Its runs inherit the
	// spec and no annotation, and need the record to follow the current policy.
	recordConf = "spark.gpuslice.rewrite"
	// maxRecord is half of what Kubernetes allows for all annotations.
	maxRecord = 128 << 10
)

// liveFields are those that the operator lets change without a restart.
var liveFields = []string{"suspend", "timeToLiveSeconds"}

// Mutate rewrites an application, or restores its last rewrite if an update leaves the user's part as it was.
func (k kind) Mutate(request admit.Request) (admit.Verdict, error) {
	app, err := k.read(request.Object)
	if err != nil || app.spec() == nil {
		return admit.Verdict{}, err
	}
	var verdict admit.Verdict
	var old document
	if request.OldObject != nil {
		if old, err = k.read(request.OldObject); err != nil {
			return admit.Verdict{}, err
		}
	}
	if old.spec() != nil && (sameRun(app.spec(), old.spec()) || sameRun(app.userSpec(), old.userSpec())) {
		app.restore(old)
	} else if verdict = app.rewrite(request, old); len(verdict.Refusals) > 0 {
		return verdict, nil
	}
	for _, key := range mutate.Misplaced(app.annotations()) {
		verdict.Warnings = append(verdict.Warnings, fmt.Sprintf("annotation %s does not reach the pods: move it to %s", key, k.annotationsOf(executor)))
	}
	verdict.Patch, err = jsonpatch.CreatePatch(request.Object, encode(app.root))
	return verdict, err
}

// Validate has nothing to add: each pod is validated in its turn.
func (kind) Validate(admit.Request) (admit.Verdict, error) { return admit.Verdict{}, nil }

func (k kind) annotationsOf(name roleName) *field.Path {
	role := k.specPath().Child(k.roleKey(name))
	if k.kubeflow {
		return role.Child("annotations")
	}
	return role.Child(k.template, "metadata", "annotations")
}

// sameRun reports whether the operator would let an application run on through a change from one spec to the other.
func sameRun(a, b object) bool {
	a, b = maps.Clone(a), maps.Clone(b)
	for _, key := range liveFields {
		delete(a, key)
		delete(b, key)
	}
	return same(a, b)
}

// document is a whole application. The zero value has no spec.
type document struct {
	kind kind
	root object
}

func (k kind) read(raw []byte) (document, error) {
	d := document{kind: k}
	if err := utiljson.Unmarshal(raw, &d.root); err != nil {
		return document{}, fmt.Errorf("reading the application: %w", err)
	}
	return d, nil
}

func (d document) spec() object { return find(d.root, d.kind.spec...) }

func (d document) setSpec(spec object) {
	last := len(d.kind.spec) - 1
	find(d.root, d.kind.spec[:last]...)[d.kind.spec[last]] = spec
}

func (d document) annotations() map[string]string {
	return stringsOf(find(d.root, "metadata", "annotations"))
}

// annotate sets an annotation, or removes it if value is empty.
func (d document) annotate(key, value string) {
	if value == "" {
		delete(find(d.root, "metadata", "annotations"), key)
		return
	}
	ensure(d.root, "metadata", "annotations")[key] = value
}

// record returns the record of the last rewrite, or an empty one if there was none.
func (d document) record() (record, error) {
	text, found := find(d.spec(), "sparkConf")[recordConf].(string)
	if !found {
		text = d.annotations()[recordAnnotation]
	}
	if text == "" {
		return record{}, nil
	}
	return parseRecord(text)
}

// applied returns the spec that kubectl last applied, if it was used.
func (d document) applied() object {
	manifest, _ := d.kind.read([]byte(d.annotations()[corev1.LastAppliedConfigAnnotation]))
	return manifest.spec()
}

// userSpec returns a copy of the spec as it would be had it never been rewritten.
func (d document) userSpec() object {
	r, _ := d.record()
	spec, _ := treeOf(d.spec()).(object)
	if conf := find(spec, "sparkConf"); conf[recordConf] != nil {
		if delete(conf, recordConf); len(conf) == 0 {
			delete(spec, "sparkConf")
		}
	}
	return r.undo(spec, d.applied())
}

func (d document) restore(old document) {
	spec := old.spec()
	for _, key := range liveFields {
		delete(spec, key)
		if value, set := d.spec()[key]; set {
			spec[key] = value
		}
	}
	d.setSpec(spec)
	for _, key := range []string{recordAnnotation, share.ChangesAnnotation} {
		d.annotate(key, old.annotations()[key])
	}
}

func (d document) rewrite(request admit.Request, old document) admit.Verdict {
	a := &application{kind: d.kind, request: request, metadata: find(d.root, "metadata"), spec: d.userSpec()}
	if _, err := d.record(); err != nil {
		a.warnf("the record of the last rewrite is unreadable, so all of the spec counts as yours: %.100q", err)
	}
	if old.spec() != nil && d.applied() == nil {
		a.warnOfDroppedCopies(old)
	}
	a.rewrite()

	var text string
	if r := newRecord(d.userSpec(), a.spec); len(r.After) > 0 {
		text = string(encode(r))
	}
	if len(text) > maxRecord {
		a.refuse(field.Forbidden(d.kind.specPath(), fmt.Sprintf(
			"the record of its rewrite would pass %d KiB: move large values, such as variables, into a ConfigMap", maxRecord>>10)))
	}
	if d.kind.scheduled && text != "" {
		ensure(a.spec, "sparkConf")[recordConf], text = text, ""
	}
	d.setSpec(a.spec)
	d.annotate(recordAnnotation, text)
	d.annotate(share.ChangesAnnotation, a.describeChanges())
	return a.verdict
}

// warnOfDroppedCopies covers the one edit that cannot be read from the object
// alone: moving a field into the template looks the same as removing it.
func (a *application) warnOfDroppedCopies(old document) {
	r, _ := old.record()
	for _, name := range roleNames {
		key := a.kind.roleKey(name)
		for _, f := range slices.Sorted(maps.Keys(find(old.spec(), key))) {
			if isCarried(f) && find(a.spec, key)[f] == nil && find(r.After, key, a.kind.template) != nil {
				a.warnf("%s is gone, and its copy in the template with it: if you meant to move it there, add it there again", a.kind.specPath().Child(key, f))
			}
		}
	}
}
