// Command fleet measures how busy some teams keep one fleet: with fixed quotas, and then with lending, kept places,
// idle reclaim and moves. The extender's own queue, quota and disruption code decides, on a simulated clock.
package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"runtime"

	"golang.org/x/sync/errgroup"
)

var (
	seeds = flag.Int("seeds", 3, "number of runs in each mean")
	days  = flag.Int("days", 3, "days that count in each run, after one to settle")
	brief = flag.Bool("brief", false, "run only with no feature and with all")
)

func main() {
	plot := flag.String("plot", "", "draw the three teams' day in this .svg or .png file")
	flag.Parse()
	if flag.NArg() > 0 || *seeds < 1 || *days < 1 {
		flag.Usage()
		os.Exit(2)
	}
	err := errors.Join(report(os.Stdout, threeTeams(), *plot), report(os.Stdout, fiveTeams(), ""), report(os.Stdout, twoContinents(), ""))
	if err != nil {
		fmt.Fprintln(os.Stderr, "fleet:", err)
		os.Exit(1)
	}
}

// report prints a row for each of the steps, and fails if the last misses a goal.
func report(out io.Writer, w workload, plot string) error {
	printHeader(out, w, *seeds)
	var tallies []*tally
	for i, step := range steps {
		if *brief && i > 0 && i < len(steps)-1 {
			continue
		}
		t, err := overSeeds(w, step)
		if err != nil {
			return fmt.Errorf("%s, %s: %w", w.name, step.name, err)
		}
		t.figures(w).print(out, step.name)
		tallies = append(tallies, t)
	}
	without, with := tallies[0], tallies[len(tallies)-1]
	if plot != "" {
		if err := plotDay(plot, w, without, with); err != nil {
			return err
		}
	}
	if err := with.figures(w).check(without.figures(w)); err != nil {
		return fmt.Errorf("%s: %w", w.name, err)
	}
	return nil
}

// overSeeds returns the sum of the runs with the seeds from 1 up.
func overSeeds(w workload, f features) (*tally, error) {
	var group errgroup.Group
	group.SetLimit(runtime.GOMAXPROCS(0))
	tallies := make([]*tally, *seeds)
	for i := range tallies {
		group.Go(func() (err error) {
			tallies[i], err = run(w, f, uint64(i+1), *days)
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	var sum tally
	for _, t := range tallies {
		sum.add(t)
	}
	return &sum, nil
}
