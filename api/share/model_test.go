package share

import "testing"

func TestTheMakersNameIsPartOfEveryProduct(t *testing.T) {
	for model, want := range map[string]bool{"NVIDIA-Tesla T4": true, "nvidia t4": true, "NVIDIA": true, "NVIDIA-Tesla P4": false} {
		if got := MatchesModel([]string{model}, "Tesla T4"); got != want {
			t.Errorf("%q matches a Tesla T4: %t", model, got)
		}
	}
}
