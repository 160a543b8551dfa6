package main

import (
	"errors"
	"fmt"
	"io"
)

const (
	// densityTolerance is how many points pack's mean density may be under best-fit's.
	densityTolerance = 3
	// mostNodeSeeds is enough for these figures, which vary little from seed to seed.
	mostNodeSeeds = 3
)

// nodeUse is how few nodes a strategy needs.
type nodeUse struct{ density, day figures }

func measureNodeUse(w workload, strategy string, seeds int) (nodeUse, error) {
	density, densityErr := overSeeds(seeds, func(seed uint64) (figures, error) { return w.density(strategy, seed) })
	day, dayErr := overSeeds(seeds, func(seed uint64) (figures, error) { return w.day(strategy, seed) })
	return nodeUse{density, day}, errors.Join(densityErr, dayErr)
}

func meanNodeUse(all []nodeUse) nodeUse {
	var densities, days []figures
	for _, use := range all {
		densities, days = append(densities, use.density), append(days, use.day)
	}
	return nodeUse{mean(densities), mean(days)}
}

// compareNodes prints the density and node-hours of best-fit and pack. It fails if pack's means fall short of best-fit's.
func compareNodes(out io.Writer, seeds int, workloads []namedWorkload) error {
	seeds = min(seeds, mostNodeSeeds)
	fmt.Fprintf(out, "\nDensity in percent at 25%% / 50%% / 75%% arrived, and a day's node-hours / pods refused, mean of %d seeds\n\n", seeds)
	fmt.Fprintln(out, "| Workload | Density, best-fit | pack | Day, best-fit | pack |\n|---|---|---|---|---|")
	row := func(name string, bestFit, pack nodeUse) {
		fmt.Fprintf(out, "| %s | %s | %s | %s | %s |\n", name,
			bestFit.density.format("%.1f"), pack.density.format("%.1f"), bestFit.day.format("%.0f"), pack.day.format("%.0f"))
	}
	var bestFits, packs []nodeUse
	for _, w := range workloads {
		bestFit, bestFitErr := measureNodeUse(w.workload, "best-fit", seeds)
		pack, packErr := measureNodeUse(w.workload, "pack", seeds)
		if err := errors.Join(bestFitErr, packErr); err != nil {
			return err
		}
		row(w.name, bestFit, pack)
		bestFits, packs = append(bestFits, bestFit), append(packs, pack)
	}
	bestFit, pack := meanNodeUse(bestFits), meanNodeUse(packs)
	row("mean", bestFit, pack)

	var misses []error
	for i, load := range densityLoads {
		if pack.density[i] < bestFit.density[i]-densityTolerance {
			misses = append(misses, fmt.Errorf("pack's density at %.0f%% is more than %d points under best-fit's", load, densityTolerance))
		}
	}
	if pack.day[0] > bestFit.day[0] {
		misses = append(misses, errors.New("pack needs more node-hours than best-fit"))
	}
	return errors.Join(misses...)
}
