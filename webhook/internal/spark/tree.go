package spark

import (
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"

	utiljson "k8s.io/apimachinery/pkg/util/json"
	"k8s.io/apimachinery/pkg/util/validation/field"
)

// object is a JSON object. Applications are changed in this form, so that
// fields which gpuslice does not know survive.
type object = map[string]any

// find returns the object at a path, or nil.
func find(o object, path ...string) object {
	for _, key := range path {
		o, _ = o[key].(object)
	}
	return o
}

// ensure returns the object at a path, making what is missing.
func ensure(o object, path ...string) object {
	for _, key := range path {
		if find(o, key) == nil {
			o[key] = object{}
		}
		o = find(o, key)
	}
	return o
}

func listOf(value any) []any {
	list, _ := value.([]any)
	return list
}

// byName indexes the items of a list that have a name.
func byName(list []any) map[string]object {
	found := make(map[string]object, len(list))
	for _, item := range list {
		o, _ := item.(object)
		if name, ok := o["name"].(string); ok {
			found[name] = o
		}
	}
	return found
}

// encode returns the JSON of a tree or of an API type, neither of which can fail to have one.
func encode(value any) []byte {
	data, err := json.Marshal(value)
	if err != nil {
		panic(err)
	}
	return data
}

// treeOf returns a copy of value as plain JSON values.
func treeOf(value any) any {
	var tree any
	if err := utiljson.Unmarshal(encode(value), &tree); err != nil {
		panic(err)
	}
	return tree
}

// decode reads the tree that stands at path as a T.
func decode[T any](tree any, path *field.Path) (T, *field.Error) {
	var typed T
	err := json.Unmarshal(encode(tree), &typed)
	if err == nil {
		return typed, nil
	}
	wrong, ok := errors.AsType[*json.UnmarshalTypeError](err)
	if !ok {
		return typed, field.Invalid(path, field.OmitValueType{}, err.Error())
	}
	for key := range strings.SplitSeq(wrong.Field, ".") {
		// The names of embedded Go types stand among the keys.
		if key != "" && key[0] >= 'a' {
			path = path.Child(key)
		}
	}
	return typed, field.TypeInvalid(path, field.OmitValueType{}, fmt.Sprintf("found %s: write %s", wrong.Value, describe(wrong.Type)))
}

func describe(t reflect.Type) string {
	switch t.Kind() {
	case reflect.String:
		return "a string, in quotes"
	case reflect.Int32, reflect.Int64:
		return "a whole number"
	case reflect.Slice:
		return "a list"
	case reflect.Bool:
		return "true or false"
	}
	return "a mapping"
}

// hollow lists the fields that mean the same empty as absent. Clients with
// typed structs, the operator among them, add and drop such fields freely.
var hollow = []string{"metadata", "annotations", "labels", "resources", "limits", "requests", "nodeSelector", "sparkConf"}

// essence returns a tree without its nulls, empty lists and empty hollow fields.
func essence(tree any) any {
	switch tree := tree.(type) {
	case object:
		kept := object{}
		for key, value := range tree {
			value = essence(value)
			if o, ok := value.(object); value != nil && (!ok || len(o) > 0 || !slices.Contains(hollow, key)) {
				kept[key] = value
			}
		}
		return kept
	case []any:
		if len(tree) == 0 {
			return nil
		}
		kept := make([]any, len(tree))
		for i, item := range tree {
			kept[i] = essence(item)
		}
		return kept
	}
	return tree
}

// fingerprint is equal for trees that mean the same.
func fingerprint(tree any) string { return string(encode(essence(tree))) }

func same(a, b any) bool { return fingerprint(a) == fingerprint(b) }

// positions maps the fingerprint of each item to its place in the list.
func positions(list []any) map[string]int {
	found := make(map[string]int, len(list))
	for i, item := range list {
		found[fingerprint(item)] = i
	}
	return found
}

// stringsOf returns the entries of an object that are strings.
func stringsOf(o object) map[string]string {
	texts := make(map[string]string, len(o))
	for key, value := range o {
		if text, ok := value.(string); ok {
			texts[key] = text
		}
	}
	return texts
}

// missing returns those of items that a list lacks.
func missing(list, items []any) []any {
	have := positions(list)
	return slices.DeleteFunc(slices.Clone(items), func(item any) bool {
		_, found := have[fingerprint(item)]
		return found
	})
}
