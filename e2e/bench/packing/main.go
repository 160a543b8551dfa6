// Command packing measures how much of a cluster each strategy allocates: on
// synthetic workloads and, given their folder, on Alibaba's public traces.
package main

import (
	"flag"
	"fmt"
	"os"
	"runtime"

	"golang.org/x/sync/errgroup"
)

func main() {
	traces := flag.String("traces", "", "folder with the openb_*.csv files of cluster-trace-gpu-v2023; without it, only the synthetic workloads run")
	seeds := flag.Int("seeds", 10, "number of runs in each mean")
	flag.Parse()
	if flag.NArg() > 0 || *seeds < 1 {
		flag.Usage()
		os.Exit(2)
	}
	var err error
	if *traces != "" {
		err = reportTraces(os.Stdout, *traces, *seeds)
	}
	if err == nil {
		err = reportSynthetic(os.Stdout, *seeds)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "packing:", err)
		os.Exit(1)
	}
}

// figures are the two allocations, in percent, that one run gives.
type figures [2]float64

func (f figures) String() string { return fmt.Sprintf("%.2f / %.2f", f[0], f[1]) }

func mean(all []figures) (m figures) {
	for _, f := range all {
		m[0] += f[0] / float64(len(all))
		m[1] += f[1] / float64(len(all))
	}
	return m
}

// overSeeds returns the mean of a run over the seeds from 1 up.
func overSeeds(seeds int, run func(seed uint64) (figures, error)) (figures, error) {
	var group errgroup.Group
	group.SetLimit(runtime.GOMAXPROCS(0))
	all := make([]figures, seeds)
	for i := range all {
		group.Go(func() (err error) {
			all[i], err = run(uint64(i + 1))
			return err
		})
	}
	err := group.Wait()
	return mean(all), err
}
