package main

import (
	"bytes"
	"os"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"k8s.io/cli-runtime/pkg/genericiooptions"
)

const (
	simulatedNodes = "sn,cpu_milli,memory_mib,gpu,model\nsmall,8000,8192,1,T4\nlarge,8000,8192,2,A10\n"
	simulatedPods  = `name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec
pair,2000,1024,2,1000,
=half,1000,1024,1,500,T4
too-large,1000,1024,1,600,
no-gpu,7000,7168,0,0,
`
)

// simulateIn runs the command in a new folder that holds nodes.csv and pods.csv.
func simulateIn(t *testing.T, pods string, args ...string) (code int, stdout, stderr string) {
	t.Helper()
	t.Chdir(t.TempDir())
	for name, text := range map[string]string{"nodes.csv": simulatedNodes, "pods.csv": pods} {
		if err := os.WriteFile(name, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	streams, _, out, errOut := genericiooptions.NewTestIOStreams()
	code = run(t.Context(), append([]string{"simulate", "--nodes=nodes.csv", "--pods=pods.csv"}, args...), streams)
	return code, out.String(), errOut.String()
}

func TestSimulateWritesSummaryPlacementsAndPlot(t *testing.T) {
	code, stdout, stderr := simulateIn(t, simulatedPods, "--compare=best-fit,pack", "--placements=out.csv", "--plot=out.svg")
	if code != 0 || stderr != "" {
		t.Fatalf("exit %d, standard error %q; want 0 and no progress bar off a terminal", code, stderr)
	}
	wantSummary := `Nodes: 2, cards: 3, pods: 4, asking for 103.33% of the cards' compute.

STRATEGY   PLACED   REFUSED   COMPUTE ALLOCATED   MEMORY ALLOCATED
pack       3        1         83.33%              83.33%
best-fit   3        1         83.33%              83.33%

Density is the allocated part of the cards on the nodes that hold a share.

STRATEGY   AT 25% LOAD   AT 50% LOAD   AT 75% LOAD   AT THE END
pack       100.00%       100.00%       83.33%        83.33%
best-fit   100.00%       100.00%       83.33%        83.33%
`
	if diff := cmp.Diff(wantSummary, stdout); diff != "" {
		t.Errorf("summary (-want +got):\n%s", diff)
	}
	placements, _ := os.ReadFile("out.csv")
	if diff := cmp.Diff("name,node,cards\npair,large,0|1\n'=half,small,0\ntoo-large,,\nno-gpu,small,\n", string(placements)); diff != "" {
		t.Errorf("placements (-want +got):\n%s", diff)
	}
	if plot, _ := os.ReadFile("out.svg"); !bytes.Contains(plot, []byte(">best-fit<")) {
		t.Error("the plot does not name best-fit")
	}
}

func TestSimulateCountsNodeHoursAndMarksLoadsNotReached(t *testing.T) {
	code, stdout, stderr := simulateIn(t, "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec\np,1,1,1,100,T4\n", "--node-hours")
	if code != 0 {
		t.Fatalf("exit %d: %s", code, stderr)
	}
	// Only one node has a T4, and there is always a pod for it.
	for _, want := range []string{"pack       -             -             -             10.00%\n", "REFUSED\npack       24 "} {
		if !strings.Contains(stdout, want) {
			t.Errorf("output lacks %q:\n%s", want, stdout)
		}
	}
}

func TestSimulateRefusesWhatItCannotUse(t *testing.T) {
	tests := map[string]struct {
		pods, flag, want string
	}{
		"bad rows":            {simulatedPods + "a,x,1,0,0\nb,1,1,1,1001\n", "--strategy=pack", "\npods.csv: line 7: gpu_milli is 1001: want 0 to 1000"},
		"an unknown strategy": {simulatedPods, "--strategy=tight", "use pack, spread or best-fit"},
		"an unknown format":   {simulatedPods, "--plot=out.bmp", "want a name that ends in .svg"},
		"a missing file":      {simulatedPods, "--pods=other.csv", "other.csv"},
		"a day with no GPU":   {"name,cpu_milli,memory_mib,num_gpu,gpu_milli\np,1,1,0,0\n", "--node-hours", "no pod asks for a card"},
		"output onto input":   {simulatedPods, "--placements=./pods.csv", "would be overwritten"},
	}
	for name, tt := range tests {
		t.Run(name, func(t *testing.T) {
			code, stdout, stderr := simulateIn(t, tt.pods, tt.flag)
			if code != 2 || stdout != "" || !strings.Contains(stderr, tt.want) {
				t.Errorf("exit %d, output %q, error %q; want 2, nothing and %q", code, stdout, stderr, tt.want)
			}
		})
	}
}
