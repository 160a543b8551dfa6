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
	// Before and After hold only the fields that differ. Lists stand whole.
	Before object `json:"before,omitempty"`
	After  object `json:"after,omitempty"`
}

func newRecord(before, after object) record {
	before, after = differences(before, after)
	return record{Version: recordVersion, Before: before, After: after}
}

func differences(before, after object) (was, now object) {
	was, now = object{}, object{}
	for key, value := range after {
		switch {
		case same(before[key], value):
		case before[key] == nil:
			now[key] = value
		case find(before, key) != nil && find(after, key) != nil:
			was[key], now[key] = differences(find(before, key), find(after, key))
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

func parseRecord(text string) (record, error) {
	var r record
	if err := utiljson.Unmarshal([]byte(text), &r); err != nil {
		return record{}, err
	}
	if r.Version != recordVersion {
		return record{}, fmt.Errorf("it has version %d, and this gpuslice reads version %d", r.Version, recordVersion)
	}
	return r, nil
}

// undo returns spec without what the rewrite put in it. Whatever has been
// edited since stays, and so does whatever is as in applied, the spec of the
// user's own manifest, where that is known.
func (r record) undo(spec, applied object) object {
	return undoObject(r.Before, r.After, spec, applied)
}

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
		if before == nil && applied == nil && same(rest, object{}) {
			return nil
		}
		return rest
	}
	switch {
	case same(current, applied):
		return current
	case same(current, after):
		return before
	case listOf(current) == nil:
		return current
	case key == "containers":
		return orNil(undoContainers(listOf(before), listOf(after), listOf(current)))
	}
	return orNil(undoItems(listOf(before), listOf(after), listOf(current)))
}

// undoItems drops the items that the rewrite added, and restores those that it changed in place.
func undoItems(before, after, current []any) []any {
	inBefore, inAfter := positions(before), positions(after)
	var result []any
	for _, item := range current {
		mark := fingerprint(item)
		_, users := inBefore[mark]
		switch i, written := inAfter[mark]; {
		case users || !written:
			result = append(result, item)
		case len(before) == len(after):
			result = append(result, before[i])
		}
	}
	return result
}

// undoContainers is undoItems for a list whose items keep their identity through edits.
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
		case !same(ours, container):
			result = append(result, item)
		}
	}
	return result
}

func orNil(list []any) any {
	if len(list) == 0 {
		return nil
	}
	return list
}
