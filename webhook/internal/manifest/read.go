// Package manifest reads Kubernetes manifests as people save them, and
// remembers the line of each field.
package manifest

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"regexp"
	"strings"

	"go.yaml.in/yaml/v3"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
	kubeyaml "sigs.k8s.io/yaml"
)

// maxFileSize bounds the memory that one file can take.
const maxFileSize = 32 << 20

// Read returns the objects of a YAML or JSON file, with Lists flattened and empty
// documents left out. Errors start with the file's name and, if known, the line.
func Read(name string, r io.Reader) ([]*Object, error) {
	text, err := io.ReadAll(io.LimitReader(r, maxFileSize+1))
	if err == nil && len(text) > maxFileSize {
		err = fmt.Errorf("the file is over %d MiB: split it", maxFileSize>>20)
	}
	if err == nil {
		// A byte-order mark may also announce UTF-16, which PowerShell writes.
		text, _, err = transform.Bytes(unicode.BOMOverride(transform.Nop), text)
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	// Files that were joined with cat have byte-order marks in the middle.
	text = bytes.ReplaceAll(text, []byte("\n\uFEFF"), []byte("\n"))

	var documents []*Object
	if start := bytes.TrimSpace(text); bytes.HasPrefix(start, []byte("{")) || bytes.HasPrefix(start, []byte("[")) {
		if documents, err = readJSON(name, text); err != nil {
			// YAML can start with a brace too.
			if asYAML, yamlErr := readYAML(name, text); yamlErr == nil {
				documents, err = asYAML, nil
			}
		}
	} else {
		documents, err = readYAML(name, text)
	}
	if err != nil {
		return nil, err
	}
	var objects []*Object
	for _, document := range documents {
		if objects, err = document.flatten(objects); err != nil {
			return nil, err
		}
	}
	return objects, nil
}

func readJSON(name string, text []byte) ([]*Object, error) {
	var documents []*Object
	decoder := json.NewDecoder(bytes.NewReader(text))
	for above, counted := 0, 0; ; {
		var raw json.RawMessage
		err := decoder.Decode(&raw)
		if errors.Is(err, io.EOF) {
			return documents, nil
		} else if err != nil {
			offset := len(bytes.TrimRight(text, " \t\r\n"))
			if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
				offset = min(int(syntax.Offset), offset)
			}
			return nil, fmt.Errorf("%s:%d: %w", name, 1+newlines(text[:offset]), err)
		}
		start := int(decoder.InputOffset()) - len(raw)
		above, counted = above+newlines(text[counted:start]), start
		document := &Object{JSON: raw, file: name, linesAbove: above, node: &yaml.Node{Line: 1}}
		// The YAML parser gives each field's line. Where it fails, messages give the document's first line.
		if root := new(yaml.Node); yaml.Unmarshal(raw, root) == nil {
			document.node = root.Content[0]
		}
		if err := document.normalize(document.node); err != nil {
			return nil, err
		}
		documents = append(documents, document)
	}
}

func readYAML(name string, text []byte) ([]*Object, error) {
	var documents []*Object
	decoder := yaml.NewDecoder(bytes.NewReader(text))
	for {
		var root yaml.Node
		if err := decoder.Decode(&root); errors.Is(err, io.EOF) {
			return documents, nil
		} else if err != nil {
			return nil, syntaxError(name, text, len(documents)+1, err)
		}
		document := &Object{file: name, node: root.Content[0]}
		if err := document.normalize(document.node); err != nil {
			return nil, err
		}
		// The values come from kubectl's own reader, in which a bare "yes" is true.
		one, err := yaml.Marshal(document.node)
		if err == nil {
			document.JSON, err = kubeyaml.YAMLToJSON(one)
		}
		if err != nil {
			return nil, document.Errorf("", "%w", err)
		}
		documents = append(documents, document)
	}
}

// commonMistakes are what editors and web pages leave in YAML. The parser's errors do not name them.
var commonMistakes = []struct {
	pattern *regexp.Regexp
	fix     string
}{
	{regexp.MustCompile(`(?m)^ *\t`), "indents with a tab: use spaces"},
	{regexp.MustCompile("(?m)^```"), "is a Markdown fence: remove it"},
	{regexp.MustCompile(`\x{A0}`), "holds a no-break space: use a plain one"},
	{regexp.MustCompile(`\{\{`), "looks like a template: render it first"},
}

// syntaxError formats a YAML error as file:line. The parser gives the line only in its message.
func syntaxError(name string, text []byte, document int, err error) error {
	message := strings.TrimPrefix(err.Error(), "yaml: ")
	for _, mistake := range commonMistakes {
		if at := mistake.pattern.FindIndex(text); at != nil {
			message += fmt.Sprintf(" (line %d %s)", 1+newlines(text[:at[0]]), mistake.fix)
		}
	}
	if rest, located := strings.CutPrefix(message, "line "); located {
		return fmt.Errorf("%s:%s", name, rest)
	}
	return fmt.Errorf("%s: document %d: %s", name, document, message)
}

func newlines(text []byte) int { return bytes.Count(text, []byte("\n")) }

// normalize refuses repeated keys, and drops the styles that do not survive being written out again.
func (o *Object) normalize(node *yaml.Node) error {
	node.HeadComment, node.LineComment, node.FootComment = "", "", ""
	if node.Style&(yaml.LiteralStyle|yaml.FoldedStyle|yaml.SingleQuotedStyle) != 0 {
		node.Style = node.Style&yaml.TaggedStyle | yaml.DoubleQuotedStyle
	}
	node.Style &^= yaml.FlowStyle
	lines := map[string]int{}
	for i, child := range node.Content {
		if node.Kind == yaml.MappingNode && i%2 == 0 && child.Value != "<<" {
			if first, repeated := lines[child.Value]; repeated {
				return fmt.Errorf("%s:%d: the key %q is also on line %d: remove one, or put --- between two objects",
					o.file, o.linesAbove+child.Line, child.Value, o.linesAbove+first)
			}
			lines[child.Value] = child.Line
		}
		if err := o.normalize(child); err != nil {
			return err
		}
	}
	return nil
}
