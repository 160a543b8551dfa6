package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/cmd/kubectl-gpuslice/internal/report"
)

type resizeOptions struct {
	size        share.Size
	container   string
	reset, wait bool
	timeout     time.Duration
}

func newResizeCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "resize POD",
		Short: "Change a running pod's share of its cards, with no restart",
		Long: "Change a running pod's share of its cards, with no restart.\n\n" +
			"It exits with 0 once the new limits hold, and with 1 if the resize is refused or still waits. One that waits goes ahead by itself.",
		Example: "  kubectl gpuslice resize notebook --memory 6Gi\n  kubectl gpuslice resize notebook --reset",
		Args:    cobra.ExactArgs(1),
	}
	flags, o := addClusterFlags(cmd), resizeOptions{}
	cmd.Flags().StringVar(&o.size.GPU, "gpu", "", "the part of each card's memory and compute, such as 0.5")
	cmd.Flags().StringVar(&o.size.Memory, "memory", "", "the memory, such as 6Gi, in total over the cards")
	cmd.Flags().StringVar(&o.size.Compute, "compute", "", "the percent of one card's compute, in total over the cards")
	cmd.Flags().StringVarP(&o.container, "container", "c", "", "the container, if several have a share")
	cmd.Flags().BoolVar(&o.reset, "reset", false, "go back to the original request: of that container, or else of all")
	cmd.Flags().BoolVar(&o.wait, "wait", false, "also wait for room, for quota, and for the use to fall")
	cmd.Flags().DurationVar(&o.timeout, "timeout", time.Minute, "how long to wait")
	cmd.MarkFlagsOneRequired("gpu", "memory", "compute", "reset")
	for _, name := range []string{"gpu", "memory", "compute"} {
		cmd.MarkFlagsMutuallyExclusive("reset", name)
	}
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		client, namespace, err := flags.connect()
		if err != nil {
			return err
		}
		pod, err := client.Resize(cmd.Context(), namespace, strings.TrimPrefix(args[0], "pod/"), o.sizes)
		if apierrors.IsInvalid(err) {
			cmd.PrintErrln("refused:", report.Printable(err.Error()))
			return errFound
		} else if err != nil {
			return err
		}
		ctx, cancel := context.WithTimeout(cmd.Context(), o.timeout)
		defer cancel()
		if pod, err = client.Await(ctx, pod, func(pod *corev1.Pod) bool { return o.final(report.ResizeOf(pod)) }); err != nil {
			return err
		}
		result := cmp.Or(report.ResizeOf(pod), &report.Resize{Subject: share.ResizeSubject(nil), Reason: share.ResizeDone, Detail: "it was never resized"})
		if err := flags.print(cmd, result, nil); err != nil || result.Reason == share.ResizeDone {
			return err
		}
		return errFound
	}
	return cmd
}

// sizes returns the pod's earlier sizes with the flags laid over them.
func (o resizeOptions) sizes(pod *corev1.Pod) (share.Sizes, error) {
	limits, err := share.LimitsOf(pod.Annotations)
	if err != nil || limits == nil {
		return nil, cmp.Or(err, fmt.Errorf("pod %s has no share to resize", pod.Name))
	}
	if o.reset && o.container == "" {
		return nil, nil
	}
	name := cmp.Or(o.container, limits.Containers[0].Name)
	if _, found := limits.Share(name); !found || o.container == "" && len(limits.Containers) > 1 {
		var names []string
		for _, c := range limits.Containers {
			names = append(names, c.Name)
		}
		return nil, errors.New("give --container one of the containers that have a share: " + strings.Join(names, ", "))
	}
	sizes, _ := share.SizesOf(pod.Annotations) // An annotation that cannot be read is replaced.
	if o.reset {
		delete(sizes, name)
		return sizes, nil
	}
	if sizes == nil {
		sizes = share.Sizes{}
	}
	size := o.size
	if was := sizes[name]; size.GPU == "" {
		size = share.Size{GPU: was.GPU, Memory: cmp.Or(size.Memory, was.Memory), Compute: cmp.Or(size.Compute, was.Compute)}
	}
	sizes[name] = size
	return sizes, nil
}

// final reports whether the command has waited long enough.
func (o resizeOptions) final(r *report.Resize) bool {
	if r == nil || r.Reason == share.ResizeDone || r.Reason == share.ResizeInfeasible {
		return true
	}
	return !o.wait && r.Reason != report.ResizeUnanswered && r.Reason != share.ResizeApplying
}
