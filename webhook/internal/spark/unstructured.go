package spark

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"

	utiljson "k8s.io/apimachinery/pkg/util/json"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/apimachinery/pkg/util/validation/field"
)

// object is a JSON object. Applications are changed in this form, so that
// fields which gpuslice does not know survive.
type object = map[string]any

// nestedMap returns the object at a path, or nil.
func nestedMap(o object, path ...string) object {
	for _, key := range path {
		o, _ = o[key].(object)
	}
	return o
}

// ensureMap returns the object at a path, making what is missing.
func ensureMap(o object, path ...string) object {
	for _, key := range path {
		if nestedMap(o, key) == nil {
			o[key] = object{}
		}
		o = nestedMap(o, key)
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

// encode returns the JSON of an unstructured value or of an API type. Neither can fail to marshal.
func encode(value any) []byte {
	data, err := json.Marshal(value)
	utilruntime.Must(err)
	return data
}

// toUnstructured returns a copy of value as plain JSON values.
func toUnstructured(value any) any {
	var copied any
	utilruntime.Must(utiljson.Unmarshal(encode(value), &copied))
	return copied
}

// decode converts an unstructured value to a T. Errors name fields under path.
func decode[T any](value any, path *field.Path) (T, *field.Error) {
	var typed T
	err := json.Unmarshal(encode(value), &typed)
	if err == nil {
		return typed, nil
	}
	wrong, ok := errors.AsType[*json.UnmarshalTypeError](err)
	if !ok {
		return typed, field.Invalid(path, field.OmitValueType{}, err.Error())
	}
	for key := range strings.SplitSeq(wrong.Field, ".") {
		// Skip the names of embedded Go types, which start with a capital.
		if key != "" && key[0] >= 'a' {
			path = path.Child(key)
		}
	}
	return typed, field.TypeInvalid(path, field.OmitValueType{}, fmt.Sprintf("found %s: write %s", wrong.Value, cmp.Or(typeNames[wrong.Type.Kind()], "a mapping")))
}

var typeNames = map[reflect.Kind]string{
	reflect.String: "a string, in quotes", reflect.Bool: "true or false", reflect.Slice: "a list",
	reflect.Int32: "a whole number", reflect.Int64: "a whole number",
}

// omitEmpty lists the fields that mean the same empty as absent. Clients with
// typed structs, the operator among them, add and drop such fields freely.
var omitEmpty = []string{"metadata", "annotations", "labels", "resources", "limits", "requests", "nodeSelector", "sparkConf"}

// normalize returns a value without its nulls, empty lists and empty omitEmpty fields.
func normalize(value any) any {
	switch value := value.(type) {
	case object:
		kept := object{}
		for key, member := range value {
			member = normalize(member)
			if o, ok := member.(object); member != nil && (!ok || len(o) > 0 || !slices.Contains(omitEmpty, key)) {
				kept[key] = member
			}
		}
		return kept
	case []any:
		if len(value) == 0 {
			return nil
		}
		kept := make([]any, len(value))
		for i, item := range value {
			kept[i] = normalize(item)
		}
		return kept
	}
	return value
}

// fingerprint is equal for values that mean the same.
func fingerprint(value any) string { return string(encode(normalize(value))) }

func equivalent(a, b any) bool { return fingerprint(a) == fingerprint(b) }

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
