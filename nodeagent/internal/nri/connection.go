// Package nri is the agent's plugin in the container runtime. It admits
// each share container before it is created, adds its cards and its gate, and
// has the driver's limit set before its first process runs.
package nri

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"sync/atomic"
	"time"

	"github.com/containerd/nri/pkg/api"
	"github.com/containerd/nri/pkg/stub"
	"github.com/go-logr/logr"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/nodeagent/internal/cgroup"
	"github.com/gpuslice/gpuslice/nodeagent/internal/gate"
	"github.com/gpuslice/gpuslice/nodeagent/internal/gate/launcher"
	"github.com/gpuslice/gpuslice/nodeagent/internal/podstore"
)

const (
	pluginIndex = "50"
	// handshakeTimeout bounds the time from connecting to being told of all containers.
	handshakeTimeout = 30 * time.Second
	// The pause between two attempts to connect doubles from minRetry to maxRetry.
	minRetry, maxRetry = 100 * time.Millisecond, 3 * time.Second
)

// ErrStarting is the state of a plugin whose first attempt to connect is not over.
var ErrStarting = errors.New("still connecting")

// Config is all that a Plugin needs.
type Config struct {
	Socket string
	// CDIKind is the kind of the devices that are added. If it is empty, cards are handed over by another route.
	CDIKind string
	// DeviceNames is how cards are named to NVIDIA's runtime, where that is the route.
	DeviceNames share.DeviceNames
	Pods        *podstore.Store
	Cgroups     *cgroup.Tree
	// CheckDevices is called for each share container once it has its devices. pid is 0 if the runtime gives none.
	CheckDevices func(c podstore.Container, pid int)
	// SetLimits is called for each share container before its first process runs. It must return when ctx ends,
	// and says whether the driver has taken each limit that it should.
	SetLimits func(ctx context.Context, c podstore.Container, cgroupDir string) bool
	// Fraction returns a container's share.FrameworkFraction, given which of its cards' levels it gets, or nothing.
	Fraction func(c podstore.Container, gets func(v1alpha1.MemoryLevel) bool) string
	// Gate returns a container's limits if it should run under one of Gates, and else nothing. It may be nil.
	Gate   func(podstore.Container) []gate.Limit
	Gates  *launcher.Launcher
	Report func(podstore.Incident)
	// TakesRules is told on each connection why the runtime takes no gate's rule for any container, or nil. It may be nil.
	TakesRules func(error)
	// Changed is told whether the plugin is connected, whenever Err changes.
	Changed func(connected bool)
	Log     logr.Logger
}

// Plugin keeps a connection to the runtime.
type Plugin struct {
	config Config
	err    atomic.Pointer[error]
}

// New returns a Plugin that is not yet connected.
func New(config Config) *Plugin { return &Plugin{config: config} }

// Err returns why the plugin is not connected, or nil if it is.
func (p *Plugin) Err() error { return *cmp.Or(p.err.Load(), &ErrStarting) }

func (p *Plugin) setErr(err error) {
	if fmt.Sprint(err) == fmt.Sprint(p.Err()) {
		return
	}
	if err == nil {
		p.config.Log.Info("Connected to the container runtime")
	} else {
		p.config.Log.Info("Not connected to the container runtime", "cause", err.Error())
		// Nothing more will be heard of these containers, and the API server knows them too.
		p.config.Pods.SetRunning(nil)
	}
	p.err.Store(&err)
	p.config.Changed(err == nil)
}

// Run connects, and connects again whenever the runtime has been away, until ctx ends.
func (p *Plugin) Run(ctx context.Context) {
	for retry := minRetry; ; retry = min(2*retry, maxRetry) {
		err := p.serve(ctx)
		if ctx.Err() != nil {
			return
		}
		if p.Err() == nil {
			retry = minRetry
		}
		p.setErr(err)
		select {
		case <-ctx.Done():
			return
		case <-time.After(retry):
		}
	}
}

// serve runs one connection, and returns why it ended.
func (p *Plugin) serve(ctx context.Context) error {
	conn, err := (&net.Dialer{}).DialContext(ctx, "unix", p.config.Socket)
	if err != nil {
		return err
	}
	defer conn.Close()
	ctx, end := context.WithCancelCause(ctx)
	defer end(nil)

	h := &hooks{Config: p.config, synchronized: make(chan struct{}), end: end}
	s, err := stub.New(h, stub.WithConnection(conn), stub.WithPluginName(share.NRIPlugin), stub.WithPluginIdx(pluginIndex),
		stub.WithLogger(stubLogger{p.config.Log}),
		stub.WithOnClose(func() { end(errors.New("the runtime closed the connection")) }))
	if err != nil {
		return err
	}
	// The stub waits for ever for a runtime that stops in the middle of the handshake, so nothing waits for the stub.
	go func() { end(s.Run(ctx)) }()
	select {
	case <-h.synchronized:
		if p.config.TakesRules != nil {
			p.config.TakesRules(h.runtime.canTakeRule(&api.LinuxContainer{SeccompPolicy: &api.LinuxSeccomp{}}))
		}
		p.setErr(nil)
	case <-time.After(handshakeTimeout):
		end(errors.New("the runtime did not finish the handshake"))
	case <-ctx.Done():
	}
	<-ctx.Done()
	return context.Cause(ctx)
}

// stubLogger shows the stub's messages at debug level: whatever matters also ends the connection.
type stubLogger struct{ log logr.Logger }

func (l stubLogger) Debugf(context.Context, string, ...any) {}
func (l stubLogger) Infof(_ context.Context, f string, a ...any) {
	l.log.V(1).Info(fmt.Sprintf(f, a...))
}
func (l stubLogger) Warnf(ctx context.Context, f string, a ...any)  { l.Infof(ctx, f, a...) }
func (l stubLogger) Errorf(ctx context.Context, f string, a ...any) { l.Infof(ctx, f, a...) }
