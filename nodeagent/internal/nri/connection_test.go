package nri

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gpuslice/gpuslice/nodeagent/internal/podstore"
)

func TestAMissingRuntimeIsReportedOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		changes := 0
		plugin := New(Config{Socket: filepath.Join(t.TempDir(), "s"), Pods: podstore.New(), Changed: func(bool) { changes++ }})
		if err := plugin.Err(); !errors.Is(err, ErrStarting) {
			t.Errorf("before the first attempt: %v", err)
		}
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		plugin.Run(ctx)
		if err := plugin.Err(); !errors.Is(err, os.ErrNotExist) || changes != 1 {
			t.Errorf("got %v after %d changes", err, changes)
		}
	})
}
