package nodeagent

import (
	"context"
	"errors"
	"time"

	"github.com/go-logr/logr"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	nodev1 "k8s.io/api/node/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"
	toolscache "k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/record"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/nodeagent/internal/podstore"
)

const (
	component = "gpuslice-agent"
	// writeTimeout bounds one request other than a watch.
	writeTimeout = 10 * time.Second
)

// cluster is the agent's view of the API server: its own node, what is on that node, and nothing else.
type cluster struct {
	writer   client.Client
	cache    cache.Cache
	watched  []client.Object
	slices   *sliceWatch
	events   record.EventBroadcaster
	recorder record.EventRecorder
}

// clientOptions names the kinds up front, so that no client needs the API server in order to be made.
func clientOptions() (client.Options, error) {
	scheme := runtime.NewScheme()
	mapper := meta.NewDefaultRESTMapper(nil)
	mapper.Add(corev1.SchemeGroupVersion.WithKind("Pod"), meta.RESTScopeNamespace)
	mapper.Add(corev1.SchemeGroupVersion.WithKind("Node"), meta.RESTScopeRoot)
	mapper.Add(coordinationv1.SchemeGroupVersion.WithKind("Lease"), meta.RESTScopeNamespace)
	mapper.Add(nodev1.SchemeGroupVersion.WithKind("RuntimeClass"), meta.RESTScopeRoot)
	mapper.Add(v1alpha1.GroupVersion.WithKind("GPUNode"), meta.RESTScopeRoot)
	return client.Options{Scheme: scheme, Mapper: mapper},
		errors.Join(corev1.AddToScheme(scheme), coordinationv1.AddToScheme(scheme), nodev1.AddToScheme(scheme), v1alpha1.AddToScheme(scheme))
}

func connect(config *rest.Config, o Options) (*cluster, error) {
	options, err := clientOptions()
	if err != nil {
		return nil, err
	}
	c := &cluster{}
	only := map[client.Object]cache.ByObject{&corev1.Pod{}: {Field: fields.OneTermEqualSelector("spec.nodeName", o.nodeName)}}
	watch := func(kind client.Object, name string) {
		only[kind] = cache.ByObject{Field: fields.OneTermEqualSelector("metadata.name", name)}
		c.watched = append(c.watched, kind)
	}
	watch(&corev1.Node{}, o.nodeName)
	watch(&v1alpha1.GPUNode{}, o.nodeName)
	if !o.usesCDI() && o.runtimeClass != "" {
		watch(&nodev1.RuntimeClass{}, o.runtimeClass)
	}
	c.cache, err = cache.New(config, cache.Options{
		Scheme: options.Scheme, Mapper: options.Mapper, ByObject: only,
		DefaultTransform: cache.TransformStripManagedFields(), ReaderFailOnMissingInformer: true,
	})
	if err != nil {
		return nil, err
	}
	if c.slices, err = newSliceWatch(config, o.nodeName); err != nil {
		return nil, err
	}

	bounded := rest.CopyConfig(config)
	bounded.Timeout = writeTimeout
	if c.writer, err = client.New(bounded, options); err != nil {
		return nil, err
	}
	core, err := corev1client.NewForConfig(bounded)
	if err != nil {
		return nil, err
	}
	c.events = record.NewBroadcaster()
	c.events.StartRecordingToSink(&corev1client.EventSinkImpl{Interface: core.Events("")})
	c.recorder = c.events.NewRecorder(options.Scheme, corev1.EventSource{Component: component, Host: o.nodeName})
	return c, nil
}

// watch keeps the pod store up to date, and calls changed after each change of any watched object, until ctx ends.
func (c *cluster) watch(ctx context.Context, pods *podstore.Store, changed func(), log logr.Logger) error {
	update := func(before, after any) {
		if last, ok := before.(toolscache.DeletedFinalStateUnknown); ok {
			before = last.Obj
		}
		pod, listed := after.(*corev1.Pod)
		// After a break in the watch, a pod that was replaced under its name looks like an update.
		if old, ok := before.(*corev1.Pod); ok && (!listed || old.UID != pod.UID) {
			pods.Forget(string(old.UID))
		}
		if listed {
			pods.Observe(pod)
		}
		changed()
	}
	handler := toolscache.ResourceEventHandlerFuncs{
		AddFunc:    func(object any) { update(nil, object) },
		UpdateFunc: update,
		DeleteFunc: func(object any) { update(object, nil) },
	}

	if err := c.slices.start(ctx, changed, log); err != nil {
		return err
	}
	synced := []toolscache.InformerSynced{c.slices.settled}
	for _, kind := range append(c.watched, &corev1.Pod{}) {
		informer, err := c.cache.GetInformer(ctx, kind)
		if err != nil {
			return err
		}
		registration, err := informer.AddEventHandler(handler)
		if err != nil {
			return err
		}
		synced = append(synced, registration.HasSynced)
	}
	go func() {
		if toolscache.WaitForCacheSync(ctx.Done(), synced...) {
			pods.MarkSynced()
			changed()
		}
	}()
	// The cache can take as long to stop as its last pause between two failed requests, so nothing waits for it.
	failed := make(chan error, 1)
	go func() { failed <- c.cache.Start(ctx) }()
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
		return nil
	}
}
