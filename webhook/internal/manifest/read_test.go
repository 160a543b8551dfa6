package manifest

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/text/encoding/unicode"
	corev1 "k8s.io/api/core/v1"
)

const (
	podYAML = "apiVersion: v1\nkind: Pod\nmetadata:\n  name: a\n"
	podJSON = `{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}}`
)

func TestFilesReadAlikeHoweverTheyWereSaved(t *testing.T) {
	two := podYAML + "---\n" + podYAML
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(two)
	if err != nil {
		t.Fatal(err)
	}
	for name, text := range map[string]string{
		"documents":         two,
		"CRLF":              strings.ReplaceAll(two, "\n", "\r\n"),
		"a byte-order mark": "\uFEFF" + two,
		"joined files":      "\uFEFF" + podYAML + "---\n\uFEFF" + podYAML,
		"UTF-16":            utf16,
		"empty documents":   "# head\n---\n---\n" + podYAML + "--- # next\n# nothing\n---\n" + podYAML + "...\n",
		"JSON values":       "\uFEFF\n" + podJSON + "\r\n\t" + podJSON,
		"JSON documents":    podJSON + "\n---\n" + podJSON,
		"a JSON array":      "[" + podJSON + "," + podJSON + "]",
		"a List":            `{"apiVersion": "v1", "kind": "List", "items": [` + podJSON + "," + podJSON + "]}",
		"a PodList":         "{apiVersion: v1, kind: PodList, items: [{metadata: {name: a}}, {metadata: {name: a}}]}",
		"anchors":           "apiVersion: v1\nkind: List\nitems:\n- &a " + podJSON + "\n- {<<: *a, kind: Pod}",
	} {
		objects, err := Read("f", strings.NewReader(text))
		if err != nil || len(objects) != 2 {
			t.Errorf("%s: got %d objects and %v, want 2", name, len(objects), err)
		}
		for _, o := range objects {
			if diff := cmp.Diff(decoded(t, podJSON), decoded(t, string(o.JSON))); diff != "" || o.Kind != "Pod" || o.Name != "a" {
				t.Errorf("%s: got %s %s (-want +got):\n%s", name, o.Kind, o.Name, diff)
			}
		}
	}
}

func decoded(t *testing.T, text string) (value map[string]any) {
	t.Helper()
	if err := json.Unmarshal([]byte(text), &value); err != nil {
		t.Fatal(err)
	}
	return value
}

func TestValuesAreThoseThatKubectlWouldSend(t *testing.T) {
	objects, err := Read("f", strings.NewReader(podYAML+"bare: yes\nquoted: 'yes'\nlarge: 9007199254740993\nday: 2026-01-02\nfolded: >\n  a\n  b\n\n    c\nflow: {url: http://a/b, none: }\n"))
	if err != nil {
		t.Fatal(err)
	}
	for _, want := range []string{`"bare":true`, `"quoted":"yes"`, `"large":9007199254740993`, `"day":"2026-01-02"`, `"folded":"a b\n\n  c\n"`, `"flow":{"none":null,"url":"http://a/b"}`} {
		if !bytes.Contains(objects[0].JSON, []byte(want)) {
			t.Errorf("%s lacks %s", objects[0].JSON, want)
		}
	}
}

func TestErrorsNameThePosition(t *testing.T) {
	const second = podYAML + "---\n" + podYAML
	for text, want := range map[string]string{
		second + "\tlabels: {}":                  "line 10 indents with a tab",
		second + "a: b: c":                       "f:10: mapping values",
		podYAML + podYAML:                        `f:5: the key "apiVersion" is also on line 1`,
		podYAML + "---\napiVersion: v1":          "f:6: the object has no kind",
		podYAML + "---\nwords":                   "f:6: this is not a Kubernetes object",
		podJSON + "\n{\n\"kind\": Pod\"]":        "f:3: invalid character",
		podJSON + "\n\n{\"kind\": \"Pod\"}":      "f:3: the Pod has no apiVersion",
		second + "  labels:\n    a: b\n    c: 1": "f:12: metadata.labels[c] has the wrong type (number): write text, in quotes",
		second + "spec:\n  containers:\n  - {}\n  - resources:\n      limits:\n        a.b/c: '1e-999999999'": "f:15: spec.containers[1].resources.limits[a.b/c]",
		second + "a: " + strings.Repeat("x", maxObjectSize):                                                   "f:6: the Pod is over 3 MiB",
		strings.Repeat(" ", maxFileSize+1):                                                                    "f: the file is over 32 MiB",
	} {
		if err := readPods(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func readPods(text string) error {
	objects, err := Read("f", strings.NewReader(text))
	for _, o := range objects {
		if err := o.Check(); err != nil {
			return err
		}
		if err := json.Unmarshal(o.JSON, &corev1.Pod{}); err != nil {
			return o.Locate(err)
		}
	}
	return err
}

func FuzzRead(f *testing.F) {
	f.Add(podYAML + "---\n" + podJSON)
	f.Add("[" + podJSON + "]")
	f.Add("{apiVersion: v1, kind: PodList, items: [&a {spec: {overhead: {cpu: 1}}}, *a]}")
	f.Fuzz(func(t *testing.T, text string) {
		if err := readPods(text); err != nil && !strings.HasPrefix(err.Error(), "f:") {
			t.Errorf("the error names no file: %v", err)
		}
	})
}

func TestInputPastALimitIsRefusedByName(t *testing.T) {
	nested := func(open, end string, depth int) string {
		return strings.Repeat(open, depth) + "1" + strings.Repeat(end, depth)
	}
	laughs := "a0: &a0 [x, x, x, x, x, x, x, x]\n"
	for i := range 12 {
		laughs += fmt.Sprintf("a%d: &a%[1]d [%s]\n", i+1, strings.Repeat(fmt.Sprintf("*a%d, ", i), 8))
	}
	for name, tc := range map[string]struct {
		text string
		want error
	}{
		"deep YAML":             {podYAML + "a: " + nested("{a: ", "}", 9000), errTooDeep},
		"past the parser's own": {podYAML + "a: " + nested("[", "]", 20_000), errTooDeep},
		"deep JSON":             {nested(`{"a":`, "}", 20_000), errTooDeep},
		"deep flow YAML":        {nested("{a: ", "}", 9000), errTooDeep},
		"an alias of itself":    {podYAML + "a: &a [*a]", errTooDeep},
		"a long list":           {podYAML + "a:\n" + strings.Repeat("- x\n", maxObjectValues), errObjectValues},
		"a long list in JSON":   {`{"a":[` + strings.Repeat("1,", maxObjectValues) + "1]}", errObjectValues},
		"aliases of aliases":    {podYAML + laughs, errObjectValues},
		"aliases of long text":  {podYAML + "a: &a " + strings.Repeat("x", 1<<20) + "\nb: [" + strings.Repeat("*a, ", 100) + "]", errExpandedSize},
		"many items":            {"[" + strings.Repeat("{},", maxObjects) + "{}]", errTooManyObjects},
		"many documents":        {strings.Repeat("---\n", maxObjects+1), errTooManyObjects},
		"too many to parse":     {podYAML + "a: [" + strings.Repeat("x,", maxFileValues) + "]", errFileValues},
	} {
		if _, err := Read("f", strings.NewReader(tc.text)); !errors.Is(err, tc.want) {
			t.Errorf("%s: got %.200v, want %v", name, err, tc.want)
		}
	}
}

func TestEachItemOfAListHasItsOwnLimit(t *testing.T) {
	item := `{"apiVersion":"v1","kind":"Pod","a":[` + strings.Repeat("1,", maxObjectValues/2) + "1]}"
	objects, err := Read("f", strings.NewReader(`{"apiVersion":"v1","kind":"List","items":[`+item+","+item+"]}"))
	if err != nil || len(objects) != 2 {
		t.Errorf("got %d objects and %v, want 2", len(objects), err)
	}
}
