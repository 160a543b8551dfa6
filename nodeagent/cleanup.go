package nodeagent

import (
	"context"
	"errors"
	"fmt"

	"github.com/go-logr/logr"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/api/v1alpha1"
)

// nodesPerPage bounds the memory that a large cluster takes.
const nodesPerPage = 100

// CleanUp removes what the agents have published: every node's gpuslice
// resources, and every GPUNode. An agent that can still write would put them back.
func CleanUp(ctx context.Context, config *rest.Config, log logr.Logger) error {
	options, err := clientOptions()
	if err != nil {
		return err
	}
	config = rest.CopyConfig(config)
	config.Timeout = writeTimeout
	c, err := client.New(config, options)
	if err != nil {
		return err
	}
	var errs []error
	for next, more := "", true; more; more = next != "" {
		var nodes corev1.NodeList
		if err := c.List(ctx, &nodes, client.Limit(nodesPerPage), client.Continue(next)); err != nil {
			return fmt.Errorf("listing nodes: %w", err)
		}
		for i := range nodes.Items {
			errs = append(errs, removeResources(ctx, c, &nodes.Items[i], log))
		}
		next = nodes.Continue
	}
	// Not found means that the CRD is gone already.
	return errors.Join(append(errs, client.IgnoreNotFound(c.DeleteAllOf(ctx, &v1alpha1.GPUNode{})))...)
}

// removeResources removes the resources, and does not set them to zero: a kubelet
// ignores a resource that it lacks, but fails running pods for one that it has none of.
func removeResources(ctx context.Context, c client.Client, node *corev1.Node, log logr.Logger) error {
	advertised := map[corev1.ResourceName]*string{}
	for _, name := range []corev1.ResourceName{share.ResourceMemory, share.ResourceCompute} {
		if _, found := node.Status.Capacity[name]; found {
			advertised[name] = nil
		}
	}
	if len(advertised) == 0 {
		return nil
	}
	log.Info("Removing the gpuslice resources", "node", node.Name)
	return client.IgnoreNotFound(patchResources(ctx, c, node.Name, advertised))
}
