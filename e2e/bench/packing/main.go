// Command packing measures how much of a cluster each strategy allocates, and on how
// few nodes: on synthetic workloads and, given their folder, on Alibaba's public traces.
package main

import (
	"flag"
	"fmt"
	"os"
	"runtime"
	"strings"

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

// figures are what one run gives.
type figures []float64

func (f figures) String() string { return f.format("%.2f") }

func (f figures) format(verb string) string {
	texts := make([]string, len(f))
	for i, figure := range f {
		texts[i] = fmt.Sprintf(verb, figure)
	}
	return strings.Join(texts, " / ")
}

func mean(all []figures) figures {
	m := make(figures, len(all[0]))
	for _, f := range all {
		for i, figure := range f {
			m[i] += figure / float64(len(all))
		}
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
	if err := group.Wait(); err != nil {
		return nil, err
	}
	return mean(all), nil
}
