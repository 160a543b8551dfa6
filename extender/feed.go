package extender

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metainternal "k8s.io/apimachinery/pkg/apis/meta/internalversion"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/extender/internal/ledger"
)

// livePods selects the pods that hold resources or may come to.
const livePods = "status.phase!=Succeeded,status.phase!=Failed"

// listPage is the number of whole objects that are in memory at once.
const listPage = 500

// feeds are the watches that fill the ledger.
type feeds []interface {
	run(ctx context.Context)
	synced() error
}

func newFeeds(config *rest.Config, kube kubernetes.Interface, books *ledger.Ledger) (feeds, error) {
	gpuslice, err := gpusliceClient(config)
	if err != nil {
		return nil, fmt.Errorf("making a client for GPUNodes: %w", err)
	}
	return feeds{
		&feed[*corev1.Pod, *ledger.Pod]{
			client: kube.CoreV1().RESTClient(), resource: "pods", selector: fields.ParseSelectorOrDie(livePods), kind: &corev1.Pod{},
			digest: ledger.NewPod, set: books.SetPod, delete: books.DeletePod, replace: books.ReplacePods,
		},
		&feed[*corev1.Node, *ledger.Machine]{
			client: kube.CoreV1().RESTClient(), resource: "nodes", selector: fields.Everything(), kind: &corev1.Node{},
			digest: ledger.NewMachine, set: books.SetMachine, delete: books.DeleteMachine, replace: books.ReplaceMachines,
		},
		&feed[*v1alpha1.GPUNode, *ledger.Inventory]{
			client: gpuslice, resource: "gpunodes", selector: fields.Everything(), kind: &v1alpha1.GPUNode{},
			digest: ledger.NewInventory, set: books.SetInventory, delete: books.DeleteInventory, replace: books.ReplaceInventories,
		},
		&feed[*policyv1.PodDisruptionBudget, *ledger.Budget]{
			client: kube.PolicyV1().RESTClient(), resource: "poddisruptionbudgets", selector: fields.Everything(), kind: &policyv1.PodDisruptionBudget{},
			digest: ledger.NewBudget, set: books.SetBudget, delete: books.DeleteBudget, replace: books.ReplaceBudgets,
		},
	}, nil
}

func gpusliceClient(config *rest.Config) (*rest.RESTClient, error) {
	scheme := runtime.NewScheme()
	if err := v1alpha1.AddToScheme(scheme); err != nil {
		return nil, err
	}
	config = rest.CopyConfig(config)
	config.APIPath, config.GroupVersion = "/apis", &v1alpha1.GroupVersion
	config.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
	return rest.RESTClientFor(config)
}

func (all feeds) run(ctx context.Context) {
	var running sync.WaitGroup
	for _, f := range all {
		running.Go(func() { f.run(ctx) })
	}
	running.Wait()
}

// synced returns nil once every feed has delivered its first list.
func (all feeds) synced() error {
	for _, f := range all {
		if err := f.synced(); err != nil {
			return err
		}
	}
	return nil
}

// feed passes one kind of object to the ledger, as records. It stands where an
// informer's cache would, so that no whole object is kept, and so that the
// ledger gets changes in the order of their versions.
type feed[O client.Object, R any] struct {
	client   cache.Getter
	resource string
	selector fields.Selector
	kind     O

	digest      func(O) R
	set, delete func(R)
	replace     func([]R, ledger.Version)
	listed      atomic.Bool
}

var _ cache.TransformingStore = (*feed[*corev1.Pod, *ledger.Pod])(nil)

// parcel carries a record through the reflector, which wants an object with a name.
type parcel[R any] struct {
	metav1.PartialObjectMetadata
	record R
}

func (f *feed[O, R]) run(ctx context.Context) {
	source := cache.NewListWatchFromClient(f.client, f.resource, metav1.NamespaceAll, f.selector)
	listWhole := source.ListWithContextFunc
	// This runs where the API server doesn't stream lists. It pages only at the latest version.
	source.ListWithContextFunc = func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
		page, err := listWhole(ctx, metav1.ListOptions{Limit: listPage, Continue: options.Continue})
		if err != nil {
			return nil, err
		}
		return f.wrapPage(page)
	}
	cache.NewReflectorWithOptions(source, f.kind, f, cache.ReflectorOptions{Name: f.resource}).RunWithContext(ctx)
}

func (f *feed[O, R]) synced() error {
	if !f.listed.Load() {
		return fmt.Errorf("the extender has not yet listed %s", f.resource)
	}
	return nil
}

func (f *feed[O, R]) wrapPage(page runtime.Object) (runtime.Object, error) {
	header, err := meta.ListAccessor(page)
	if err != nil {
		return nil, err
	}
	list := &metainternal.List{ListMeta: metav1.ListMeta{ResourceVersion: header.GetResourceVersion(), Continue: header.GetContinue()}}
	return list, meta.EachListItem(page, func(item runtime.Object) error {
		list.Items = append(list.Items, f.wrap(item))
		return nil
	})
}

// wrap takes an object of the feed's kind, or a parcel: the reflector passes nothing else.
func (f *feed[O, R]) wrap(item any) *parcel[R] {
	if p, wrapped := item.(*parcel[R]); wrapped {
		return p
	}
	object := item.(O)
	p := &parcel[R]{record: f.digest(object)}
	p.Namespace, p.Name = object.GetNamespace(), object.GetName()
	return p
}

func (f *feed[O, R]) Transformer() cache.TransformFunc {
	return func(item any) (any, error) { return f.wrap(item), nil }
}

func (f *feed[O, R]) Add(item any) error { return f.Update(item) }

func (f *feed[O, R]) Update(item any) error {
	f.set(f.digest(item.(O)))
	return nil
}

func (f *feed[O, R]) Delete(item any) error {
	f.delete(f.digest(item.(O)))
	return nil
}

func (f *feed[O, R]) Replace(items []any, version string) error {
	records := make([]R, len(items))
	for i, item := range items {
		records[i] = f.wrap(item).record
	}
	f.replace(records, ledger.ParseVersion(version))
	f.listed.Store(true)
	return nil
}

func (f *feed[O, R]) Resync() error { return nil }
