package main

import (
	"strings"

	"github.com/spf13/cobra"

	"github.com/gpuslice/gpuslice/cmd/kubectl-gpuslice/internal/report"
)

func newWhyCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "why POD",
		Short: "Say why a pod waits, or what has happened to it on its card",
		Args:  cobra.ExactArgs(1),
	}
	flags := addClusterFlags(cmd)
	cmd.ValidArgsFunction = func(cmd *cobra.Command, args []string, _ string) ([]string, cobra.ShellCompDirective) {
		client, namespace, err := flags.connect()
		if err != nil || len(args) > 0 {
			return nil, cobra.ShellCompDirectiveNoFileComp
		}
		return client.PodNames(cmd.Context(), namespace), cobra.ShellCompDirectiveNoFileComp
	}
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		client, namespace, err := flags.connect()
		if err != nil {
			return err
		}
		pod, events, err := client.Pod(cmd.Context(), namespace, strings.TrimPrefix(args[0], "pod/"))
		if err != nil {
			return err
		}
		snapshot, err := client.Snapshot(cmd.Context(), namespace)
		if err != nil {
			return err
		}
		client.Measure(cmd.Context(), snapshot, func(node string) bool { return node == pod.Spec.NodeName })
		return flags.print(cmd, report.Explain(snapshot, pod, events), snapshot.Gaps)
	}
	return cmd
}
