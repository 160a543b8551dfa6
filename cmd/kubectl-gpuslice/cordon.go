package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/cmd/kubectl-gpuslice/internal/cluster"
	"github.com/gpuslice/gpuslice/cmd/kubectl-gpuslice/internal/drain"
	"github.com/gpuslice/gpuslice/cmd/kubectl-gpuslice/internal/report"
)

func newCordonCommand() *cobra.Command {
	return newCardCommand("cordon", "Keep new shares off a card, and leave those that run", func(c *cardCommand) error { return c.setCordon(true) })
}

func newUncordonCommand() *cobra.Command {
	return newCardCommand("uncordon", "Let a card take shares again", func(c *cardCommand) error { return c.setCordon(false) })
}

// cardCommand is a run of a command that acts on one card.
type cardCommand struct {
	*cobra.Command
	client *cluster.Client
	// card is as the user named it. setCordon finds its uuid.
	node, card, uuid string
	dryRun           bool
}

func newCardCommand(name, short string, run func(*cardCommand) error) *cobra.Command {
	cmd := &cobra.Command{
		Use: name + " NODE CARD", Short: short, Long: short + ". CARD is an index or a UUID.",
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	flags := addConnectionFlags(cmd)
	dryRun := cmd.Flags().String("dry-run", "none", "client only says what would be done")
	cmd.Flags().Lookup("dry-run").NoOptDefVal = "client"
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if len(args) != 2 {
			return fmt.Errorf("give a node and a card's index or UUID, as in `kubectl gpuslice %s gpu-1 0`", name)
		}
		if *dryRun != "none" && *dryRun != "client" {
			return fmt.Errorf("--dry-run is %q: use client or none", *dryRun)
		}
		client, _, err := flags.connect()
		if err != nil {
			return err
		}
		return plainError(run(&cardCommand{Command: cmd, client: client, node: args[0], card: args[1], dryRun: *dryRun == "client"}))
	}
	return cmd
}

func (c *cardCommand) setCordon(cordoned bool) error {
	var changed bool
	err := c.client.EditGPUNode(c.Context(), c.node, func(node *v1alpha1.GPUNode) (write bool, err error) {
		if c.uuid, err = drain.FindCard(node, c.card); err != nil {
			return false, err
		}
		changed = drain.SetCordon(&node.Spec, c.uuid, cordoned)
		return changed && !c.dryRun, nil
	})
	if err != nil {
		return err
	}
	done := "cordoned"
	if !cordoned {
		done = "uncordoned"
	}
	if !changed {
		done = "already " + done
	}
	c.say("card %s of node %s %s", c.uuid, c.node, done)
	return nil
}

// say tells of one thing that was done.
func (c *cardCommand) say(format string, args ...any) {
	if c.dryRun {
		format += " (dry run)"
	}
	fmt.Fprintln(c.OutOrStdout(), report.Printable(fmt.Sprintf(format, args...)))
}
