package main

import (
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/gpuslice/gpuslice/cmd/kubectl-gpuslice/internal/cluster"
	"github.com/gpuslice/gpuslice/cmd/kubectl-gpuslice/internal/report"
)

func newWhyCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "why (POD | TYPE/NAME)",
		Short: "Say why a pod waits, or what has happened to it on its card",
		Long: `Say why a pod waits, or what it uses and what has happened to it on its card.

Given a Deployment, a Job or any other owner of pods, report on its pods,
and on those that were refused and so never created.`,
		Example: "  kubectl gpuslice why notebook\n  kubectl gpuslice why deploy/server",
		Args:    cobra.RangeArgs(1, 2),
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
		kind, name, err := flags.object(strings.Join(args, "/"))
		if err != nil {
			return err
		}
		if kind == podKind {
			return whyPod(cmd, flags, client, namespace, name)
		}
		return whyWorkload(cmd, flags, client, kind, namespace, name)
	}
	return cmd
}

var podKind = corev1.SchemeGroupVersion.WithKind("Pod")

// object reads a pod's name, or TYPE/NAME with any of kubectl's spellings of a type.
func (f *clusterFlags) object(arg string) (kind schema.GroupVersionKind, name string, err error) {
	resource, name, typed := strings.Cut(arg, "/")
	switch {
	case !typed && arg != "":
		return podKind, arg, nil
	case resource == "" || name == "" || strings.Contains(name, "/"):
		return kind, "", fmt.Errorf("%q names no object: give a pod's name, or TYPE/NAME as in deployment/server", arg)
	}
	mapper, err := f.kube.ToRESTMapper()
	if err != nil {
		return kind, "", err
	}
	versioned, grouped := schema.ParseResourceArg(strings.ToLower(resource))
	if kind, err = mapper.KindFor(grouped.WithVersion("")); err != nil && versioned != nil {
		kind, err = mapper.KindFor(*versioned)
	}
	if meta.IsNoMatchError(err) {
		err = fmt.Errorf("the cluster has no type %q: see `kubectl api-resources`", resource)
	}
	return kind, name, err
}

func whyPod(cmd *cobra.Command, flags *clusterFlags, client *cluster.Client, namespace, name string) error {
	pod, events, err := client.Pod(cmd.Context(), namespace, name)
	if err != nil {
		return err
	}
	snapshot, err := snapshotFor(cmd, client, namespace, *pod)
	if err != nil {
		return err
	}
	return flags.print(cmd, report.Explain(snapshot, pod, events), snapshot.Gaps)
}

func whyWorkload(cmd *cobra.Command, flags *clusterFlags, client *cluster.Client, kind schema.GroupVersionKind, namespace, name string) error {
	workload, err := client.Workload(cmd.Context(), kind, namespace, name)
	if err != nil {
		return err
	}
	snapshot, err := snapshotFor(cmd, client, namespace, workload.Pods...)
	if err != nil {
		return err
	}
	return flags.print(cmd, report.ExplainWorkload(snapshot, workload), slices.Concat(workload.Gaps, snapshot.Gaps))
}

// snapshotFor reads the cluster, with the live use on the pods' nodes.
func snapshotFor(cmd *cobra.Command, client *cluster.Client, namespace string, pods ...corev1.Pod) (*cluster.Snapshot, error) {
	snapshot, err := client.Snapshot(cmd.Context(), namespace)
	if err != nil {
		return nil, err
	}
	nodes := map[string]bool{}
	for i := range pods {
		nodes[pods[i].Spec.NodeName] = true
	}
	client.Measure(cmd.Context(), snapshot, func(node string) bool { return nodes[node] })
	return snapshot, nil
}
