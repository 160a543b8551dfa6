package extender

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metainternal "k8s.io/apimachinery/pkg/apis/meta/internalversion"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/extender/internal/autoscale"
	"github.com/gpuslice/gpuslice/extender/internal/ledger"
)

// livePods selects the pods that hold resources or may come to.
const livePods = "status.phase!=Succeeded,status.phase!=Failed"

// listPageSize is the number of whole objects that are in memory at once.
const listPageSize = 500

// newReflectors returns the watches that fill the ledger.
func (s *server) newReflectors(gpuslice cache.Getter) []*cache.Reflector {
	core, policy, a, l := s.client.CoreV1().RESTClient(), s.client.PolicyV1().RESTClient(), s.allocator, s.ledger
	newPod, newNode := ledger.NewPod, ledger.NewNode
	if s.autoscaling {
		newPod, newNode = autoscale.NewPod, autoscale.NewNode
	}
	return []*cache.Reflector{
		newStore(newPod, a.SetPod, a.DeletePod, a.ReplacePods).watch(core, "pods", livePods, &corev1.Pod{}),
		newStore(newNode, l.SetNode, l.DeleteNode, l.ReplaceNodes).watch(core, "nodes", "", &corev1.Node{}),
		newStore(ledger.NewInventory, l.SetInventory, l.DeleteInventory, l.ReplaceInventories).watch(gpuslice, "gpunodes", "", &v1alpha1.GPUNode{}),
		newStore(ledger.NewBudget, l.SetBudget, l.DeleteBudget, l.ReplaceBudgets).watch(policy, "poddisruptionbudgets", "", &policyv1.PodDisruptionBudget{}),
		newStore(ledger.NewNamespace, l.SetNamespace, l.DeleteNamespace, l.ReplaceNamespaces).watch(core, "namespaces", "", &corev1.Namespace{}),
	}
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

// store passes one kind of object from a reflector to the ledger, as records. It takes
// the place of an informer's queue and cache, so that no whole object is kept, and
// the ledger gets changes in the order of their versions.
type store[O client.Object, R any] struct {
	transform   func(O) R
	set, delete func(R)
	replace     func([]R, ledger.Version)
}

var _ cache.TransformingStore = (*store[*corev1.Pod, *ledger.Pod])(nil)

func newStore[O client.Object, R any](transform func(O) R, set, remove func(R), replace func([]R, ledger.Version)) *store[O, R] {
	return &store[O, R]{transform: transform, set: set, delete: remove, replace: replace}
}

// wrapper carries a record through the reflector, which wants an object with a name.
type wrapper[R any] struct {
	metav1.PartialObjectMetadata
	record R
}

func (s *store[O, R]) watch(api cache.Getter, resource, selector string, kind O) *cache.Reflector {
	lw := cache.NewFilteredListWatchFromClient(api, resource, metav1.NamespaceAll, func(o *metav1.ListOptions) { o.FieldSelector = selector })
	return s.reflector(lw, resource, kind)
}

func (s *store[O, R]) reflector(lw *cache.ListWatch, resource string, kind O) *cache.Reflector {
	list := lw.ListWithContextFunc
	// This runs where the API server doesn't stream lists. Such a server pages only a list of the latest version.
	lw.ListWithContextFunc = func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
		page, err := list(ctx, metav1.ListOptions{Limit: listPageSize, Continue: options.Continue})
		if err != nil {
			return nil, err
		}
		return s.wrapPage(page)
	}
	return cache.NewReflectorWithOptions(lw, kind, s, cache.ReflectorOptions{Name: resource})
}

func (s *store[O, R]) wrapPage(page runtime.Object) (runtime.Object, error) {
	header, err := meta.ListAccessor(page)
	if err != nil {
		return nil, err
	}
	list := &metainternal.List{ListMeta: metav1.ListMeta{ResourceVersion: header.GetResourceVersion(), Continue: header.GetContinue()}}
	return list, meta.EachListItem(page, func(item runtime.Object) error {
		list.Items = append(list.Items, s.wrap(item))
		return nil
	})
}

// wrap takes an object of the store's kind, or a wrapper: the reflector passes nothing else.
func (s *store[O, R]) wrap(item any) *wrapper[R] {
	if w, wrapped := item.(*wrapper[R]); wrapped {
		return w
	}
	object := item.(O)
	w := &wrapper[R]{record: s.transform(object)}
	w.Namespace, w.Name = object.GetNamespace(), object.GetName()
	return w
}

func (s *store[O, R]) Transformer() cache.TransformFunc {
	return func(item any) (any, error) { return s.wrap(item), nil }
}

func (s *store[O, R]) Add(item any) error { return s.Update(item) }

func (s *store[O, R]) Update(item any) error {
	s.set(s.transform(item.(O)))
	return nil
}

func (s *store[O, R]) Delete(item any) error {
	s.delete(s.transform(item.(O)))
	return nil
}

func (s *store[O, R]) Replace(items []any, version string) error {
	records := make([]R, len(items))
	for i, item := range items {
		records[i] = s.wrap(item).record
	}
	s.replace(records, ledger.ParseVersion(version))
	return nil
}

func (s *store[O, R]) Resync() error { return nil }
