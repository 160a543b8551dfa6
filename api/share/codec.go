package share

import (
	"encoding/json"
	"errors"
	"fmt"
)

// recordVersion is the format of every record. A field that older readers can
// safely ignore is added without changing it.
const recordVersion = 1

type record interface {
	Limits | Allocation | DryRun | Usage
	validate() error
}

func encode[R record](r R) (string, error) {
	if err := r.validate(); err != nil {
		return "", err
	}
	body, err := json.Marshal(r)
	if err != nil {
		return "", err
	}
	// A valid record has at least one field, so the comma is always followed.
	return fmt.Sprintf(`{"version":%d,%s`, recordVersion, body[1:]), nil
}

// decode reads the record under key. It returns nil if there is none.
func decode[R record](annotations map[string]string, key string) (*R, error) {
	text, found := annotations[key]
	if !found {
		return nil, nil
	}
	r, err := parse[R]([]byte(text))
	if err != nil {
		return nil, fmt.Errorf("annotation %s: %w", key, err)
	}
	return r, nil
}

func parse[R record](text []byte) (*R, error) {
	var header struct {
		Version int `json:"version"`
	}
	if err := json.Unmarshal(text, &header); err != nil {
		return nil, err
	}
	if header.Version != recordVersion {
		return nil, fmt.Errorf("version is %d, and this release of gpuslice reads version %d", header.Version, recordVersion)
	}
	var r R
	if err := json.Unmarshal(text, &r); err != nil {
		return nil, err
	}
	return &r, r.validate()
}

// validateContainers checks that a record names at least one container, each once.
func validateContainers[C interface{ validate() error }](containers []C, name func(C) string) error {
	if len(containers) == 0 {
		return errors.New("containers is empty")
	}
	seen := make(map[string]bool, len(containers))
	for i, c := range containers {
		if name(c) == "" || seen[name(c)] {
			return fmt.Errorf("containers[%d]: name %q is empty or repeated", i, name(c))
		}
		seen[name(c)] = true
		if err := c.validate(); err != nil {
			return fmt.Errorf("containers[%d]: %w", i, err)
		}
	}
	return nil
}
