package main

import (
	"strings"
	"testing"

	"k8s.io/cli-runtime/pkg/genericiooptions"
)

func TestBadArgumentsAreRefusedBeforeAnyRequest(t *testing.T) {
	for command, want := range map[string]string{
		"top --sort-by=size":              "use one of booked, compute, idle, memory, peak",
		"top -l a=(":                      "--selector",
		"top cards -l a=b":                "use `top pods`",
		"top cards --sort-by=idle":        "use `top pods`",
		"top --suggest-after=-1h":         "--suggest-after is -1h",
		"cordon gpu-1":                    "give a node and a card",
		"uncordon gpu-1 0 1":              "give a node and a card",
		"drain gpu-1 0 --dry-run=perhaps": "use client or none",
	} {
		streams, _, _, stderr := genericiooptions.NewTestIOStreams()
		// With no such kubeconfig, a command that went on would reach no cluster.
		args := append(strings.Fields(command), "--kubeconfig="+t.TempDir()+"/none")
		if code := run(t.Context(), args, streams); code != 2 || !strings.Contains(stderr.String(), want) {
			t.Errorf("%s: got %d and %q, want 2 and %q", command, code, stderr, want)
		}
	}
}
