package spark

import (
	"fmt"
	"maps"

	utiljson "k8s.io/apimachinery/pkg/util/json"
)

const recordVersion = 1

// record is what a rewrite changed in an application's spec, kept with the
// application so that the user's part can be told from ours.
type record struct {
	Version int `json:"version"`
	// Before and After hold only the fields that differ. A list that differs is stored whole.
	Before object `json:"before,omitempty"`
	After  object `json:"after,omitempty"`
}

// differences returns the fields in which two objects differ, with their values in each.
func differences(before, after object) (was, now object) {
	was, now = object{}, object{}
	for key, value := range after {
		switch {
		case equivalent(before[key], value):
		case before[key] == nil:
			now[key] = value
		case nestedMap(before, key) != nil && nestedMap(after, key) != nil:
			was[key], now[key] = differences(nestedMap(before, key), nestedMap(after, key))
		default:
			was[key], now[key] = before[key], value
		}
	}
	for key, value := range before {
		if _, kept := after[key]; !kept {
			was[key] = value
		}
	}
	return was, now
}

// record returns the record of the last rewrite, or an empty one if there was none.
func (d document) record() (record, error) {
	text, found := nestedMap(d.spec(), "sparkConf")[recordConf].(string)
	if !found {
		text = d.annotations()[recordAnnotation]
	}
	var r record
	if text == "" {
		return r, nil
	}
	if err := utiljson.Unmarshal([]byte(text), &r); err != nil {
		return record{}, err
	}
	if r.Version != recordVersion {
		return record{}, fmt.Errorf("it has version %d, and this gpuslice reads version %d", r.Version, recordVersion)
	}
	return r, nil
}

// undoObject returns current without what the rewrite from before to after put in it.
// It keeps values that were edited since, and values that match applied, which is
// what kubectl last applied (nil if unknown).
func undoObject(before, after, current, applied object) object {
	result := maps.Clone(current)
	for key, was := range before {
		if after[key] == nil && current[key] == nil {
			result[key] = was
		}
	}
	for key, ours := range after {
		if current[key] == nil {
			continue
		}
		if result[key] = undoValue(key, before[key], ours, current[key], applied[key]); result[key] == nil {
			delete(result, key)
		}
	}
	return result
}

func undoValue(key string, before, after, current, applied any) any {
	afterObject, _ := after.(object)
	if currentObject, _ := current.(object); currentObject != nil && afterObject != nil {
		beforeObject, _ := before.(object)
		appliedObject, _ := applied.(object)
		rest := undoObject(beforeObject, afterObject, currentObject, appliedObject)
		if before == nil && applied == nil && equivalent(rest, object{}) {
			return nil
		}
		return rest
	}
	switch {
	case equivalent(current, applied):
		return current
	case equivalent(current, after):
		return before
	case listOf(current) == nil:
		return current
	}
	undoList := undoItems
	if key == "containers" {
		undoList = undoContainers
	}
	if rest := undoList(listOf(before), listOf(after), listOf(current)); len(rest) > 0 {
		return rest
	}
	return nil
}

// undoItems drops the items that the rewrite added, and restores those that it changed in place.
func undoItems(before, after, current []any) []any {
	inBefore, inAfter := positions(before), positions(after)
	var result []any
	for _, item := range current {
		key := fingerprint(item)
		_, existed := inBefore[key]
		switch i, written := inAfter[key]; {
		case existed || !written:
			result = append(result, item)
		case len(before) == len(after):
			result = append(result, before[i])
		}
	}
	return result
}

// undoContainers is undoItems for containers, which are matched by name, so that edits inside one survive.
func undoContainers(before, after, current []any) []any {
	inBefore, inAfter := byName(before), byName(after)
	var result []any
	for _, item := range current {
		container, _ := item.(object)
		name, _ := container["name"].(string)
		was, ours := inBefore[name], inAfter[name]
		switch {
		case ours == nil:
			result = append(result, item)
		case was != nil:
			result = append(result, undoObject(was, ours, container, nil))
		case name == driver.container() || name == executor.container():
			result = append(result, undoObject(object{"name": name}, ours, container, nil))
		case !equivalent(ours, container):
			result = append(result, item)
		}
	}
	return result
}
