package nodeagent

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	nodev1 "k8s.io/api/node/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"tags.cncf.io/container-device-interface/pkg/cdi"

	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/nodeagent/internal/enforcer"
	"github.com/gpuslice/gpuslice/nodeagent/internal/nri"
	"github.com/gpuslice/gpuslice/nodeagent/internal/podstore"
)

// oldCRDRetry is how soon a status that the CRD refused is tried again.
const oldCRDRetry = time.Minute

// publisher keeps the node's GPUNode and extended resources up to date, and writes only what has changed.
type publisher struct {
	*cluster
	options Options
	pods    *podstore.Store
	cards   *enforcer.Enforcer
	plugin  *nri.Plugin
	cordons *cordons
	// specs is nil with the Env hand-over.
	specs     *cdi.Cache
	published atomic.Bool
	renewedAt time.Time
	// invalidAt is when the CRD last refused a status.
	invalidAt time.Time
}

func newPublisher(c *cluster, o Options, pods *podstore.Store, cards *enforcer.Enforcer, plugin *nri.Plugin) *publisher {
	p := &publisher{cluster: c, options: o, pods: pods, cards: cards, plugin: plugin, cordons: &cordons{file: o.cordonFile}}
	if o.usesCDI() {
		// It never fails: a spec's errors are kept in the cache.
		p.specs, _ = cdi.NewCache(cdi.WithSpecDirs(strings.Split(o.cdiDirs, ",")...))
	}
	return p
}

// ready fails until the GPUNode has been published, whatever it then says: a node without a driver must not hold up a rollout.
func (p *publisher) ready() error {
	if !p.published.Load() {
		return errors.New("the GPUNode is not published yet")
	}
	return nil
}

func (p *publisher) sync(ctx context.Context) error {
	inventory := p.cards.Snapshot()
	if !inventory.Settled || !p.pods.Snapshot().Synced() || errors.Is(p.plugin.Err(), nri.ErrStarting) {
		return nil
	}
	key := client.ObjectKey{Name: p.options.nodeName}
	node, gpuNode := &corev1.Node{}, &v1alpha1.GPUNode{}
	if err := p.cache.Get(ctx, key, node); err != nil {
		return fmt.Errorf("reading the Node that --node-name names: %w", err)
	}
	if err := p.cache.Get(ctx, key, gpuNode); apierrors.IsNotFound(err) {
		gpuNode.ObjectMeta = metav1.ObjectMeta{
			Name:            node.Name,
			OwnerReferences: []metav1.OwnerReference{{APIVersion: "v1", Kind: "Node", Name: node.Name, UID: node.UID}},
		}
		gpuNode.Spec.CordonedCards = p.cordons.last()
		if err := p.writer.Create(ctx, gpuNode); err != nil {
			return fmt.Errorf("creating the GPUNode: %w", err)
		}
	} else if err != nil {
		return err
	}

	// A Lease that cannot be written must not keep a card's fault from being published.
	leaseErr := p.renewLease(ctx, gpuNode)
	found, err := p.examine(ctx, node, inventory)
	if err != nil {
		return err
	}
	status := nextStatus(gpuNode.Status, found)
	// The resources come first, so that a node that is ready is one that the scheduler can choose.
	if err := errors.Join(p.advertise(ctx, node, status.Cards), p.publishStatus(ctx, gpuNode, status)); err != nil {
		return fmt.Errorf("publishing the node's cards: %w", err)
	}
	p.published.Store(true)
	return leaseErr
}

// publishStatus falls back on what an older CRD accepts, since helm does not upgrade CRDs.
func (p *publisher) publishStatus(ctx context.Context, gpuNode *v1alpha1.GPUNode, status v1alpha1.GPUNodeStatus) error {
	if time.Since(p.invalidAt) > oldCRDRetry {
		if err := p.updateStatus(ctx, gpuNode, status); !apierrors.IsInvalid(err) {
			return err
		}
		p.invalidAt = time.Now()
	}
	return p.updateStatus(ctx, gpuNode, forOldCRD(status))
}

func (p *publisher) updateStatus(ctx context.Context, gpuNode *v1alpha1.GPUNode, status v1alpha1.GPUNodeStatus) error {
	if equality.Semantic.DeepEqual(status, gpuNode.Status) {
		return nil
	}
	updated := gpuNode.DeepCopy()
	updated.Status = status
	return p.writer.Status().Update(ctx, updated)
}

// examine looks for whatever keeps the cards from being offered.
func (p *publisher) examine(ctx context.Context, node *corev1.Node, inventory enforcer.Snapshot) (findings, error) {
	var pods corev1.PodList
	if err := p.cache.List(ctx, &pods, client.UnsafeDisableDeepCopy); err != nil {
		return findings{}, err
	}
	f := findings{Snapshot: inventory, handOver: v1alpha1.HandOver(p.options.handOver), obstacles: devicePluginObstacles(node, pods.Items)}
	f.obstacles = append(f.obstacles, draObstacles(node.Name, p.slices.list())...)
	switch name := p.options.runtimeClass; {
	case p.options.usesCDI():
		f.obstacles = append(f.obstacles, nriObstacles(p.plugin.Err())...)
		f.unreachable = withoutDevice(p.specs, p.options.cdiKind, inventory.Cards)
	case name != "":
		class := &nodev1.RuntimeClass{}
		if err := p.cache.Get(ctx, client.ObjectKey{Name: name}, class); apierrors.IsNotFound(err) {
			class = nil
		} else if err != nil {
			return findings{}, err
		}
		f.obstacles = append(f.obstacles, runtimeObstacles(node, name, class)...)
	}
	return f, nil
}

func (p *publisher) advertise(ctx context.Context, node *corev1.Node, cards []v1alpha1.Card) error {
	due := map[corev1.ResourceName]*string{}
	for name, amount := range totals(cards, node.Status.Capacity, p.pods.Snapshot().Idle()) {
		due[name] = new(amount.String())
	}
	if len(due) == 0 {
		return nil
	}
	return patchResources(ctx, p.writer, node.Name, due)
}

// patchResources sets extended resources of a node, and removes those that are nil. The kubelet would
// copy capacity to allocatable by itself, but only at its next update.
func patchResources(ctx context.Context, writer client.Client, nodeName string, amounts map[corev1.ResourceName]*string) error {
	patch, err := json.Marshal(map[string]map[string]map[corev1.ResourceName]*string{"status": {"capacity": amounts, "allocatable": amounts}})
	if err != nil {
		return err
	}
	return writer.Status().Patch(ctx, &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: nodeName}}, client.RawPatch(types.MergePatchType, patch))
}

// markStopped keeps new shares away while no agent runs. The cards and the node's resources stay as they are.
func (p *publisher) markStopped(ctx context.Context) error {
	if !p.published.Load() {
		return nil
	}
	gpuNode := &v1alpha1.GPUNode{}
	err := p.writer.Get(ctx, client.ObjectKey{Name: p.options.nodeName}, gpuNode)
	if err == nil {
		setNotReady(&gpuNode.Status, obstacle{v1alpha1.ReasonAgentStopped, "The node agent has stopped. If it does not return, look at its DaemonSet's pod on this node"})
		err = p.writer.Status().Update(ctx, gpuNode)
	}
	// An uninstall takes the agent's rights away first.
	if apierrors.IsForbidden(err) || apierrors.IsUnauthorized(err) {
		return nil
	}
	return client.IgnoreNotFound(err)
}
