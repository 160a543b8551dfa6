// Package manifest reads Kubernetes manifests as people save them, and
// remembers the line of each field.
package manifest

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
	kubeyaml "sigs.k8s.io/yaml"
)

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
	if err == nil {
		err = checkPunctuation(text)
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	// Files that were joined with cat have byte-order marks in the middle.
	text = bytes.ReplaceAll(text, []byte("\n\uFEFF"), []byte("\n"))

	var documents []*Object
	if start := bytes.TrimSpace(text); bytes.HasPrefix(start, []byte("{")) || bytes.HasPrefix(start, []byte("[")) {
		if documents, err = readJSON(name, text); errors.As(err, &notJSONError{}) {
			// YAML can start with a brace too. If the text is neither, it was more likely meant as JSON.
			if asYAML, yamlErr := readYAML(name, text); yamlErr == nil || errors.As(yamlErr, new(limitError)) {
				documents, err = asYAML, yamlErr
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
		// All of the file is within the limits before any of it is converted.
		if document.JSON == nil {
			if document.JSON, err = toJSON(document.node); err != nil {
				return nil, document.Errorf("", "%s", err.Error())
			}
		}
		if objects, err = document.flatten(objects); err != nil {
			return nil, err
		}
	}
	return objects, nil
}

func readYAML(name string, text []byte) ([]*Object, error) {
	var documents []*Object
	var used budget
	decoder := yaml.NewDecoder(bytes.NewReader(text))
	for {
		var root yaml.Node
		if err := decoder.Decode(&root); errors.Is(err, io.EOF) {
			return documents, nil
		} else if err != nil {
			return nil, syntaxError(name, text, len(documents)+1, err)
		}
		document := &Object{file: name, node: root.Content[0]}
		if err := document.prepare(&used); err != nil {
			return nil, err
		}
		documents = append(documents, document)
	}
}

// toJSON converts a document with kubectl's own reader, in which a bare "yes" is true.
// That takes many times the text's size in memory, so a list goes one item at a time where it can.
func toJSON(document *yaml.Node) ([]byte, error) {
	items := itemsOf(document)
	if items == nil || hasAlias(document) {
		return convert(document)
	}
	converted := make([]json.RawMessage, len(items.Content))
	for i, item := range items.Content {
		var err error
		if converted[i], err = convert(item); err != nil {
			return nil, err
		}
	}
	list, err := json.Marshal(converted)
	if err != nil || items == document {
		return list, err
	}
	content := items.Content
	items.Content = nil
	head, err := convert(document)
	items.Content = content
	var members map[string]json.RawMessage
	if err := cmp.Or(err, json.Unmarshal(head, &members)); err != nil {
		return nil, err
	}
	members["items"] = list
	return json.Marshal(members)
}

func convert(node *yaml.Node) ([]byte, error) {
	text, err := yaml.Marshal(node)
	if err != nil {
		return nil, err
	}
	return kubeyaml.YAMLToJSON(text)
}

func hasAlias(node *yaml.Node) bool {
	return node.Kind == yaml.AliasNode || slices.ContainsFunc(node.Content, hasAlias)
}

// itemsOf returns the items of a document that is a list of objects, or nil.
func itemsOf(document *yaml.Node) *yaml.Node {
	items := document
	if _, kind := child(document, "kind"); kind != nil && strings.HasSuffix(kind.Value, "List") {
		_, items = child(document, "items")
	}
	if items == nil || items.Kind != yaml.SequenceNode {
		return nil
	}
	return items
}

// commonMistakes are what editors and web pages leave in YAML. The parser's errors do not name them.
var commonMistakes = []struct {
	pattern *regexp.Regexp
	fix     string
}{
	{regexp.MustCompile(`(?m)^ *\t`), "indents with a tab: use spaces"},
	{regexp.MustCompile("(?m)^```"), "is a Markdown fence: remove it"},
	{regexp.MustCompile(`(?m)^[ \t]*//`), "is a comment that JSON does not allow: remove it"},
	{regexp.MustCompile(`\x{A0}`), "holds a no-break space: use a plain one"},
	{regexp.MustCompile(`\{\{`), "looks like a template: render it first"},
}

// syntaxError formats a YAML error as file:line. The parser gives the line only in its message.
func syntaxError(name string, text []byte, document int, err error) error {
	message := strings.TrimPrefix(err.Error(), "yaml: ")
	if strings.Contains(message, "exceeded max depth") {
		return fmt.Errorf("%s: document %d: %w", name, document, errTooDeep)
	}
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

// prepare checks a document that has just been parsed against the limits, and normalizes it.
func (o *Object) prepare(used *budget) error {
	if at, err := used.spend(o.node); err != nil {
		return fmt.Errorf("%s:%d: %w", o.file, at.Line, err)
	}
	return o.normalize(o.node)
}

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
				return fmt.Errorf("%s:%d: the key %.100q is also on line %d: remove one, or put --- between two objects",
					o.file, child.Line, child.Value, first)
			}
			lines[child.Value] = child.Line
		}
		if err := o.normalize(child); err != nil {
			return err
		}
	}
	return nil
}
