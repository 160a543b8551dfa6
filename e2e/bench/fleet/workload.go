package main

import (
	"math"
	"time"
)

// cardsPerNode is also the size of the largest job, which needs a node to itself.
const cardsPerNode = 8

// workload is a fleet, and the teams that share it.
type workload struct {
	name  string
	nodes int
	teams []team
}

func (w workload) cards() float64 { return float64(w.nodes * cardsPerNode) }

// role is what a team's pods are, which decides what may be done to them.
type role int

const (
	// serving pods are replicas, which are movable. An evicted one is replaced for the rest of its life.
	serving role = iota
	// notebook pods go idle, and can then be reclaimed. Nothing replaces them.
	notebook
	// batch pods may borrow every card. An evicted one starts again from nothing.
	batch
)

// team is a namespace, and the pods that it sends. Each time is the mean of an exponential distribution.
type team struct {
	name  string
	role  role
	quota int64
	// sizes are in cards, and each is as likely as the others.
	sizes []float64
	life  time.Duration
	// busyFor is how long a notebook works before it goes idle, and reclaimAfter is its policy's idle.after.
	busyFor, reclaimAfter time.Duration
	// perHour gives the rate at which pods arrive at an hour of the day. Without it, backlog pods are always waiting.
	perHour func(hour float64) float64
	backlog int
}

// threeTeams is the workload on which the queue and the placement were tuned.
func threeTeams() workload {
	return workload{name: "Three teams on 64 cards", nodes: 8, teams: []team{
		replicas("serving", 24, 2*time.Hour, wave(7, 21, 14), 0.25, 0.25, 0.25, 0.4, 0.5, 0.5, 0.5, 0.75),
		{
			name: "research", role: notebook, quota: 22, sizes: []float64{0.125, 0.25, 0.25, 0.5},
			life: 10 * time.Hour, busyFor: 3 * time.Hour, reclaimAfter: time.Hour, perHour: shift(8, 17, 9, 0.5),
		},
		{name: "batch", role: batch, quota: 18, sizes: []float64{0.25, 0.25, 0.5, 0.5, 1, 1, 1, 2, 4, 8}, life: time.Hour, backlog: 20},
	}}
}

// fiveTeams has other sizes, lifetimes and peaks, and two teams that borrow. It set the bound on moves, and nothing else.
func fiveTeams() workload {
	return workload{name: "Five teams on 80 cards", nodes: 10, teams: []team{
		replicas("chat", 22, 4*time.Hour, wave(6, 17, 20), 0.3, 0.5, 0.5, 1),
		replicas("vision", 12, 45*time.Minute, wave(3, 9, 11), 0.2, 0.35, 0.6),
		{
			name: "analysts", role: notebook, quota: 20, sizes: []float64{0.1, 0.2, 0.2, 0.33, 1},
			life: 14 * time.Hour, busyFor: 2 * time.Hour, reclaimAfter: 30 * time.Minute, perHour: shift(7, 19, 5, 0.2),
		},
		{name: "training", role: batch, quota: 18, sizes: []float64{1, 1, 2, 2, 4, 4, 8}, life: 90 * time.Minute, backlog: 10},
		{name: "sweeps", role: batch, quota: 8, sizes: []float64{0.2, 0.5, 0.5, 1, 2}, life: 30 * time.Minute, perHour: shift(0, 6, 40, 8)},
	}}
}

// twoContinents has offices whose days are nine hours apart, replicas of up to two cards, and long jobs. Nothing was tuned on it.
func twoContinents() workload {
	office := func(name string, quota int64, perHour func(hour float64) float64) team {
		return team{
			name: name, role: notebook, quota: quota, sizes: []float64{0.15, 0.25, 0.5, 0.5, 1},
			life: 8 * time.Hour, busyFor: 150 * time.Minute, reclaimAfter: 45 * time.Minute, perHour: perHour,
		}
	}
	return workload{name: "Two continents on 96 cards", nodes: 12, teams: []team{
		replicas("search", 20, 3*time.Hour, wave(8, 16, 9), 0.2, 0.4, 0.4, 0.7),
		replicas("assistant", 22, 6*time.Hour, wave(5, 18, 18), 0.5, 1, 1, 2),
		office("east", 16, shift(1, 10, 4, 0.2)),
		office("west", 14, shift(10, 19, 3.5, 0.2)),
		{name: "pretraining", role: batch, quota: 16, sizes: []float64{2, 4, 4, 8}, life: 2 * time.Hour, backlog: 6},
		{name: "evaluation", role: batch, quota: 8, sizes: []float64{0.25, 0.5, 1, 1}, life: 20 * time.Minute, backlog: 15},
	}}
}

// replicas returns a serving team whose arrivals would hold load(hour) cards.
func replicas(name string, quota int64, life time.Duration, load func(hour float64) float64, sizes ...float64) team {
	var meanSize float64
	for _, size := range sizes {
		meanSize += size / float64(len(sizes))
	}
	perHour := func(hour float64) float64 { return load(hour) / meanSize / life.Hours() }
	return team{name: name, role: serving, quota: quota, sizes: sizes, life: life, perHour: perHour}
}

// wave is a daily sine, from low to high at the hour of the peak.
func wave(low, high, peak float64) func(hour float64) float64 {
	return func(hour float64) float64 { return low + (high-low)*(1+math.Cos(2*math.Pi*(hour-peak)/24))/2 }
}

// shift is one rate between two hours, and another for the rest of the day.
func shift(from, to, during, otherwise float64) func(hour float64) float64 {
	return func(hour float64) float64 {
		if from <= hour && hour < to {
			return during
		}
		return otherwise
	}
}

// features are the settings that a run turns on.
type features struct {
	name                    string
	lend, keep, idle, moves bool
}

// steps goes from a fleet with nothing set to one with everything.
var steps = []features{
	{name: "fixed quotas"},
	{name: "lending, with no place kept", lend: true},
	{name: "lending, and a place kept for a large job", lend: true, keep: true},
	{name: "and idle reclaim", lend: true, keep: true, idle: true},
	{name: "and moves", lend: true, keep: true, idle: true, moves: true},
}
