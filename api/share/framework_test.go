package share

import "testing"

func TestAFrameworkIsLeftRoomForItsContext(t *testing.T) {
	for name, tc := range map[string]struct {
		limit, visible int64
		want           string
	}{
		"a quarter of a card that shows whole": {3727, 15360, "0.20097656"},
		"a share that shows alone":             {4096, 4096, "0.84375000"},
		"a whole card":                         {14910, 15360, "0.92903645"},
		"a share too small for the room":       {1000, 1000, "0.50000000"},
		"a card of unknown size":               {1, 0, "0.50000000"},
		"the largest card":                     {1 << 30, 1 << 30, "0.99999940"},
	} {
		if got := FrameworkFraction(tc.limit, tc.visible); got != tc.want || len(got) != FrameworkFractionLength {
			t.Errorf("%s: got %s, want %s", name, got, tc.want)
		}
	}
}
