package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/pmezard/go-difflib/difflib"
	"sigs.k8s.io/yaml"

	"github.com/gpuslice/gpuslice/webhook"
)

var explainFormats = map[string]func(io.Writer, []webhook.Explanation) error{
	"diff": writeDiffs,
	"yaml": writeAdmitted(toYAML),
	"json": writeAdmitted(indentJSON),
}

// writeAdmitted prints as kubectl does: one object as itself, and any other number as a List.
func writeAdmitted(format func([]byte) ([]byte, error)) func(io.Writer, []webhook.Explanation) error {
	return func(w io.Writer, explanations []webhook.Explanation) error {
		var admitted [][]byte
		for _, e := range explanations {
			if e.After != nil {
				admitted = append(admitted, e.After)
			}
		}
		text := bytes.Join(admitted, []byte(","))
		if len(explanations) != 1 {
			text = fmt.Appendf(nil, `{"apiVersion":"v1","kind":"List","items":[%s]}`, text)
		} else if len(admitted) == 0 {
			return nil
		}
		text, err := format(text)
		if err == nil {
			_, err = w.Write(text)
		}
		return err
	}
}

// indentJSON also sorts the keys, drops the escapes that YAML would not read, and adds those that a terminal needs.
func indentJSON(text []byte) ([]byte, error) {
	var value any
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.UseNumber()
	if err := decoder.Decode(&value); err != nil {
		return nil, err
	}
	var out bytes.Buffer
	encoder := json.NewEncoder(&out)
	encoder.SetEscapeHTML(false)
	encoder.SetIndent("", "    ")
	err := encoder.Encode(value)
	return []byte(escapeControls(out.String())), err
}

func toYAML(text []byte) ([]byte, error) {
	text, err := indentJSON(text)
	if err != nil {
		return nil, err
	}
	return yaml.JSONToYAML(text)
}

func writeDiffs(w io.Writer, explanations []webhook.Explanation) error {
	for _, e := range explanations {
		if err := writeDiff(w, e); err != nil {
			return err
		}
	}
	return nil
}

func writeDiff(w io.Writer, e webhook.Explanation) error {
	if e.After == nil {
		return nil
	}
	if bytes.Equal(e.Before, e.After) {
		_, err := fmt.Fprintf(w, "# %s: unchanged\n", e.Object)
		return err
	}
	var sides [2][]string
	for i, object := range [...][]byte{e.Before, e.After} {
		text, err := toYAML(object)
		if err != nil {
			return err
		}
		sides[i] = slices.Collect(strings.Lines(string(text)))
	}
	return difflib.WriteUnifiedDiff(w, difflib.UnifiedDiff{
		A: sides[0], FromFile: e.Object + " (submitted)",
		B: sides[1], ToFile: e.Object + " (admitted)",
		Context: 3,
	})
}
