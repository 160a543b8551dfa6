package mainjob

import (
	"context"
	"fmt"
	"os"
	"testing"

	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/e2e/internal/harness"
	"github.com/gpuslice/gpuslice/e2e/internal/sandbox"
)

// TestPlainProcessesGetAPodItsCard keeps the sandbox of a user without root working, as CI has root.
func TestPlainProcessesGetAPodItsCard(t *testing.T) {
	s, err := sandbox.Start(t.Context(), sandbox.Options{Name: fmt.Sprint("plain-", os.Getpid()), Mode: sandbox.ProcessesOnly})
	harness.Must(t, err)
	t.Cleanup(func() { harness.Must(t, s.Down()) })
	harness.Must(t, s.Install(t.Context(), sandbox.Release{}))

	pod := harness.Pod("default", "placed", "0.25")
	harness.Must(t, s.Client.Create(t.Context(), pod))
	harness.Eventually(t, "the pod's card", func(ctx context.Context) error {
		if err := s.Client.Get(ctx, client.ObjectKeyFromObject(pod), pod); err != nil {
			return err
		}
		if limit := pod.Annotations[share.MemoryMiBPrefix+"main"]; limit != "3727" {
			return fmt.Errorf("its limit is %q MiB", limit)
		}
		return nil
	})
}
