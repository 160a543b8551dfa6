package main

import (
	"github.com/spf13/cobra"

	"github.com/gpuslice/gpuslice/cmd/kubectl-gpuslice/internal/report"
)

func newAuditCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "audit",
		Short: "Show what dry-run policies would change or refuse, by workload",
		Long: `Show what the GPUPolicies with dryRun: true would have changed or refused in the
pods that were made under them, summed up by workload.

The exit code is 1 if a pod would be refused.`,
		Args: cobra.NoArgs,
	}
	flags := addClusterFlags(cmd)
	everywhere := cmd.Flags().BoolP("all-namespaces", "A", false, "audit every namespace")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		client, namespace, err := flags.connect()
		if err != nil {
			return err
		}
		if *everywhere {
			namespace = ""
		}
		dryRuns, err := client.DryRuns(cmd.Context(), namespace)
		if err != nil {
			return err
		}
		audit, gaps := report.NewAudit(dryRuns)
		if err := flags.print(cmd, audit, gaps); err != nil || !audit.Refuses() {
			return err
		}
		return errFound
	}
	return cmd
}
