package manifest

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"strconv"
	"strings"

	jsonpatch "github.com/evanphx/json-patch/v5"
	"go.yaml.in/yaml/v3"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	kubejson "sigs.k8s.io/json"
)

// Object is one object of a file.
type Object struct {
	metav1.TypeMeta
	// Name is the generateName if there is no name.
	Name, Namespace string
	JSON            []byte

	file string
	node *yaml.Node
}

// flatten appends the object to objects or, if it is a list, its items.
func (o *Object) flatten(objects []*Object) ([]*Object, error) {
	var head struct {
		metav1.TypeMeta `json:",inline"`
		Metadata        struct {
			Name         string `json:"name"`
			GenerateName string `json:"generateName"`
			Namespace    string `json:"namespace"`
		} `json:"metadata"`
		Items json.RawMessage `json:"items"`
	}
	switch {
	case bytes.Equal(o.JSON, []byte("null")):
		return objects, nil
	case o.JSON[0] == '[':
		return o.flattenItems(objects, o.JSON, o.node)
	case o.JSON[0] != '{':
		return nil, o.Errorf("", "this is not a Kubernetes object, which has an apiVersion and a kind")
	}
	if err := kubejson.UnmarshalCaseSensitivePreserveInts(o.JSON, &head); err != nil {
		return nil, o.Locate(err)
	}
	if head.TypeMeta == (metav1.TypeMeta{}) && o.Kind != "" {
		// The items of a PodList need not say that they are pods.
		inherited, _ := json.Marshal(o.TypeMeta) // Strings always marshal.
		merged, err := jsonpatch.MergePatch(o.JSON, inherited)
		if err != nil {
			return nil, o.Errorf("", "%w", err)
		}
		head.TypeMeta, o.JSON = o.TypeMeta, merged
	}
	o.TypeMeta, o.Name, o.Namespace = head.TypeMeta, cmp.Or(head.Metadata.Name, head.Metadata.GenerateName), head.Metadata.Namespace
	switch {
	case o.Kind == "":
		return nil, o.Errorf("", "the object has no kind: add one, such as Pod")
	case o.APIVersion == "":
		return nil, o.Errorf("", "the %s has no apiVersion: add one, such as v1", o.Kind)
	case o.Kind == "List" && head.Items == nil:
		return objects, nil
	case strings.HasSuffix(o.Kind, "List") && head.Items != nil:
		_, items := find(o.node, "items")
		return o.flattenItems(objects, head.Items, items)
	}
	return append(objects, o), nil
}

func (o *Object) flattenItems(objects []*Object, list json.RawMessage, node *yaml.Node) ([]*Object, error) {
	var items []json.RawMessage
	if json.Unmarshal(list, &items) != nil {
		return nil, o.Errorf("items", "items must be a list of objects")
	}
	for i, raw := range items {
		item := &Object{JSON: raw, file: o.file, node: node}
		item.APIVersion, item.Kind = o.APIVersion, strings.TrimSuffix(o.Kind, "List")
		if node.Kind == yaml.SequenceNode && i < len(node.Content) {
			item.node = node.Content[i]
		}
		var err error
		if objects, err = item.flatten(objects); err != nil {
			return nil, err
		}
	}
	return objects, nil
}

// Position returns "file:line" for a path such as spec.containers[0].resources.limits[a.b/c].
// If the file does not hold all of the path, it is the position of the longest prefix that is there.
func (o *Object) Position(path string) string {
	line, _ := find(o.node, path)
	return fmt.Sprintf("%s:%d", o.file, line)
}

// Errorf returns an error that starts with the position of the path. Text among the arguments stays on one short line.
func (o *Object) Errorf(path, format string, args ...any) error {
	for i, arg := range args {
		if text, ok := arg.(string); ok {
			args[i] = strings.ReplaceAll(fmt.Sprintf("%.300s", text), "\n", `\n`)
		}
	}
	return fmt.Errorf("%s: %w", o.Position(path), fmt.Errorf(format, args...))
}

// find follows a path as far as it can, and returns the line of the last key that it found, and that key's value.
func find(node *yaml.Node, path string) (line int, found *yaml.Node) {
	line = node.Line
	for path != "" {
		var step string
		if rest, bracketed := strings.CutPrefix(path, "["); bracketed {
			step, path, _ = strings.Cut(rest, "]")
		} else if end := strings.IndexAny(path, ".["); end >= 0 {
			step, path = path[:end], path[end:]
		} else {
			step, path = path, ""
		}
		path = strings.TrimPrefix(path, ".")
		key, value := child(node, step)
		if key == nil {
			break
		}
		line, node = key.Line, value
	}
	return line, node
}

func child(node *yaml.Node, step string) (key, value *yaml.Node) {
	if node.Kind == yaml.AliasNode {
		node = node.Alias
	}
	if index, err := strconv.Atoi(step); node.Kind == yaml.SequenceNode && err == nil && index >= 0 && index < len(node.Content) {
		return node.Content[index], node.Content[index]
	}
	for i := 0; node.Kind == yaml.MappingNode && i+1 < len(node.Content); i += 2 {
		if node.Content[i].Value == step {
			return node.Content[i], node.Content[i+1]
		}
	}
	return nil, nil
}
