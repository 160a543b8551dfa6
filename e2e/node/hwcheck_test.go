package node

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/gpuslice/gpuslice/e2e/internal/driver"
	"github.com/gpuslice/gpuslice/e2e/internal/harness"
)

func TestTheHardwareCheckRunsThroughOnTheSimulatedDriver(t *testing.T) {
	harness.NeedKubelet(t)
	sideBySide(t)
	harness.Must(t, harness.Cluster.Build(t.Context(), "./nodeagent/hwcheck"))
	config := t4s(1)
	config.CgroupLimits, config.Cards[0].UnseenMiB = driver.LimitsCharged, 6
	dir, _ := startDriver(t, "hwcheck", config, "--control-device")

	if _, err := harness.Cluster.Exec(t.Context(), "hwcheck", "--driver-root", filepath.Join(dir, "cards")); !strings.Contains(fmt.Sprint(err), "found no GPU, so nothing was checked") {
		t.Errorf("with no driver: %v", err)
	}

	// This stands in for nvidia-smi, so its rows show only that its output is read.
	smi := fmt.Appendf(nil, "#!/bin/sh\ncase $1 in --id=*) echo '1536, 16, 1520';; *) echo '%s, Tesla T4, 15360';; esac\n", config.Cards[0].UUID)
	harness.Must(t, os.WriteFile(filepath.Join(dir, "smi"), smi, 0o644))
	// Figures that depend on the machine's load may fail their rows, and so the program.
	const script = `cd "$0" && install smi nvidia-smi &&
		PATH=$0:$PATH hwcheck --driver-root "$0" --window 9s || test $? = 1`
	table := harness.Exec(t, "sh", "-c", script, dir)
	t.Log("\n" + table)
	for _, row := range []string{
		`Tesla T4, driver 580.95.05, levels Driver and Throttle`,
		`inventory . pass`,
		`attribution . pass .* counts as 362 MiB`,
		`no context . pass .* counts as 262 MiB`,
		`managed memory . pass .* took 256 MiB of the card's free memory and 0 of a share's`,
		`gate's cost .* a refusal took`,
		`gate and signals .* 0 went unchecked`,
		`nvidia-smi under a gate . pass`,
		`kill .* killed .* its neighbour ran on`,
		`driver limit . pass .*CUDA error 2`,
		`gate's self-test . pass .* its context took 106 MiB`,
		`gate . pass .* holds 15\d\d of 1536 MiB`,
		`sample period . pass .* every 167ms`,
		`alone .* paused for 0s`,
		`throttling .* did \d+\.\d% and \d+\.\d% of the work, with ([1-9]\d*\.\d|0\.[1-9])s of pauses`,
		`equal shares .* with 0\.0s of pauses`,
		`backlog .* did \d+\.\d% and \d+\.\d% of the work`,
		`idle .* an idle neighbour showed no sign: true`,
	} {
		if !regexp.MustCompile(row).MatchString(table) {
			t.Errorf("no row matches %q", row)
		}
	}
	if left, _ := filepath.Glob(harness.Cluster.HostPath("/sys/fs/cgroup/*/gpuslice-hwcheck-*")); len(left) > 0 {
		t.Errorf("it left %v", left)
	}
	t.Run("a program under a gate", func(t *testing.T) { checkProgramUnderGate(t, dir) })
}

func checkProgramUnderGate(t *testing.T, driverRoot string) {
	// The program is hwcheck's own CUDA workload, which takes commands on its input.
	const script = `exec 2>&1
		printf 'total 0\nallocate 512\nallocate 512\nallocate 64\n' |
			hwcheck --driver-root "$0" --limit-mib 1024 hwcheck cuda-process "$0" false
		hwcheck --driver-root "$0" --limit-mib 1024 false || echo "a program that failed gave $?"`
	output := harness.Exec(t, "sh", "-c", script, driverRoot)
	for _, want := range []string{
		`(?m)^1024\n0\ncuMemAlloc_v2: .*out of memory.*\n0$`,
		`exit status 0 under a limit of 1024 MiB; 1 allocations were refused, and 0 went unchecked`,
		`a program that failed gave 1`,
	} {
		if !regexp.MustCompile(want).MatchString(output) {
			t.Errorf("nothing matches %q in:\n%s", want, output)
		}
	}
}
