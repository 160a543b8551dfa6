package devicecheck

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/nodeagent/internal/podstore"
)

// checker returns a Checker of containers that have the device nodes, and the messages that it reports.
func checker(t *testing.T, handOver v1alpha1.HandOver, nodes string) (*Checker, *[]string) {
	root := t.TempDir()
	for node := range strings.FieldsSeq(nodes) {
		if err := errors.Join(os.MkdirAll(root+"/dev", 0o755), os.WriteFile(filepath.Join(root, "dev", node), nil, 0o644)); err != nil {
			t.Fatal(err)
		}
	}
	var messages []string
	return &Checker{
		HandOver: handOver,
		Root:     func(string, int) (string, error) { return root, nil },
		Report:   func(i podstore.Incident) { messages = append(messages, i.Message) },
	}, &messages
}

func TestOnlyAContainerWithNoCardsNodeIsReported(t *testing.T) {
	for nodes, want := range map[string]int{"null": 1, "nvidiactl nvidia-uvm": 1, "null nvidia12": 0, "dxg": 0, "": 0} {
		for handOver, fix := range map[v1alpha1.HandOver]string{v1alpha1.HandOverCDI: "cdi generate", v1alpha1.HandOverEnv: "when-unprivileged"} {
			k, messages := checker(t, handOver, nodes)
			k.Check(podstore.Container{ID: "id", Name: "main"}, 0)
			if len(*messages) != want || want > 0 && !strings.Contains((*messages)[0], fix) {
				t.Errorf("%q under %s: got %q", nodes, handOver, *messages)
			}
		}
	}
}

func TestTheReportIsRepeatedBeforeItsEventExpires(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		k, messages := checker(t, v1alpha1.HandOverEnv, "null")
		for range 59 {
			k.Check(podstore.Container{ID: "id"}, 0)
			time.Sleep(time.Minute)
		}
		if len(*messages) != 2 {
			t.Errorf("got %d reports within an hour, want 2", len(*messages))
		}
	})
}
