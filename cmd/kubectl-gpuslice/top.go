package main

import (
	"slices"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"

	"github.com/gpuslice/gpuslice/cmd/kubectl-gpuslice/internal/report"
)

func newTopCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "top [cards|pods]",
		Short: "Show cards and pods, booked against used",
		Long: `Show every card, and the namespace's shares.

In a bar, █ is in use, ░ is booked but idle, and · is free. A ? stands where the
node's agent could not be asked, which needs the right to get pods/proxy in
gpuslice's namespace.`,
		ValidArgs: []string{"cards", "pods"},
		Args:      cobra.MatchAll(cobra.MaximumNArgs(1), cobra.OnlyValidArgs),
	}
	flags := addClusterFlags(cmd)
	everywhere := cmd.Flags().BoolP("all-namespaces", "A", false, "show the pods of every namespace")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		client, namespace, err := flags.connect()
		if err != nil {
			return err
		}
		if *everywhere {
			namespace = ""
		}
		snapshot, err := client.Snapshot(cmd.Context(), namespace)
		if err != nil {
			return err
		}
		client.Measure(cmd.Context(), snapshot, func(string) bool { return true })

		var top report.Top
		if !slices.Contains(args, "pods") {
			top.Cards = report.Cards(snapshot)
		}
		if !slices.Contains(args, "cards") {
			elsewhere := func(pod corev1.Pod) bool { return namespace != "" && pod.Namespace != namespace }
			top.Shares = report.Shares(snapshot, slices.DeleteFunc(slices.Clone(snapshot.Pods), elsewhere))
		}
		if len(top.Cards)+len(top.Shares) == 0 {
			cmd.PrintErrln("No resources found.")
		}
		return flags.print(cmd, top, snapshot.Gaps)
	}
	return cmd
}
