package sandbox

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"regexp"
	"slices"
	"strings"
	"syscall"

	jsonpatch "github.com/evanphx/json-patch/v5"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/yaml"
)

// Replica is a component that runs as plain processes: with the arguments, the
// configuration and the ServiceAccount that the chart gave its pod.
type Replica struct {
	// Process names the gpuslice program's process, as in "extender-0".
	Process string
	// KubeScheduler names the process of the scheduler beside an extender.
	KubeScheduler string
	// MetricsURL and ProbeURL are where the program serves /metrics and /readyz.
	MetricsURL, ProbeURL string
	// ExtenderURL is where an extender serves the scheduler's verbs.
	ExtenderURL string
}

func (s *Sandbox) startAsProcesses(ctx context.Context, components []Component) error {
	for _, c := range components {
		if _, err := s.StartReplica(ctx, c, 0); err != nil {
			return err
		}
	}
	return nil
}

// StartReplica starts replica n of a component as plain processes, in place of
// any that run, and waits until it is ready. Install starts replica 0.
func (s *Sandbox) StartReplica(ctx context.Context, c Component, n int, extraArgs ...string) (Replica, error) {
	name := strings.TrimPrefix(c.program(), "gpuslice-")
	r := Replica{Process: fmt.Sprintf("%s-%d", name, n)}
	args, env, err := s.containerCommand(ctx, c, name)
	if err != nil {
		return r, err
	}
	var node string
	if c == Agent {
		node = NodeName
		if err := client.IgnoreAlreadyExists(s.AddNodes(ctx, HollowNode{Name: node})); err != nil {
			return r, err
		}
	}
	kubeconfig, err := s.ServiceAccountKubeconfig(ctx, Namespace, c.Key().Name, node)
	if err != nil {
		return r, err
	}
	var addresses [3]string
	for i := range addresses {
		if addresses[i], err = FreeAddress(); err != nil {
			return r, err
		}
	}
	r.MetricsURL, r.ProbeURL = "http://"+addresses[0], "http://"+addresses[1]
	args = append(args, "--kubeconfig="+kubeconfig, "--metrics-bind-address="+addresses[0], "--health-probe-bind-address="+addresses[1])

	switch c {
	case Webhook:
		config, err := s.prepareWebhook(ctx)
		if err != nil {
			return r, err
		}
		args = append(args, "--config="+config, "--host=127.0.0.1")
	case Scheduler:
		r.KubeScheduler, r.ExtenderURL = fmt.Sprintf("scheduler-%d", n), "http://"+addresses[2]
		args = append(args, "--bind-address="+addresses[2])
	case Agent:
		// The chart's paths are those of the pod's mounts.
		args = append(args, "--hand-over=Env", "--driver-root="+s.DriverRoot(), "--state-dir=", "--node-nri-socket=")
	}
	if err := s.replace(ctx, r.Process, c.program(), append(args, extraArgs...), env); err != nil {
		return r, err
	}
	if c == Scheduler {
		if err := s.startKubeScheduler(ctx, r, kubeconfig); err != nil {
			return r, err
		}
	}
	return r, s.awaitProcess(ctx, r.Process, func(ctx context.Context) error { return probe(ctx, r.ProbeURL+"/readyz") })
}

func (s *Sandbox) replace(ctx context.Context, name, program string, args, env []string) error {
	if pid, _ := s.PID(name); pid != 0 {
		if err := s.Stop(ctx, name, syscall.SIGTERM); err != nil {
			return err
		}
	}
	return s.startProcess(name, program, args, env)
}

// containerCommand returns a container's arguments as a kubelet would pass them, and those of its variables that have a plain value.
func (s *Sandbox) containerCommand(ctx context.Context, c Component, container string) (args, variables []string, err error) {
	var deployment appsv1.Deployment
	var daemonSet appsv1.DaemonSet
	workload, spec := client.Object(&deployment), &deployment.Spec.Template.Spec
	if c == Agent {
		workload, spec = &daemonSet, &daemonSet.Spec.Template.Spec
	}
	if err := s.Client.Get(ctx, c.Key(), workload); err != nil {
		return nil, nil, err
	}
	i := slices.IndexFunc(spec.Containers, func(c corev1.Container) bool { return c.Name == container })
	if i < 0 {
		return nil, nil, fmt.Errorf("%s has no container named %s", c.Key(), container)
	}
	fields := map[string]string{"spec.nodeName": NodeName, "metadata.namespace": Namespace, "metadata.name": container}
	var expansions []string
	for _, env := range spec.Containers[i].Env {
		if env.ValueFrom == nil {
			variables = append(variables, env.Name+"="+env.Value)
		} else if env.ValueFrom.FieldRef != nil {
			env.Value = fields[env.ValueFrom.FieldRef.FieldPath]
		}
		expansions = append(expansions, "$("+env.Name+")", env.Value)
	}
	args = spec.Containers[i].Args
	for i, arg := range args {
		args[i] = strings.NewReplacer(expansions...).Replace(arg)
	}
	return args, variables, nil
}

// prepareWebhook points the webhook's Service at this machine, and returns its configuration file.
func (s *Sandbox) prepareWebhook(ctx context.Context) (string, error) {
	var service corev1.Service
	if err := s.Client.Get(ctx, Webhook.Key(), &service); err != nil {
		return "", err
	}
	patch := client.RawPatch(types.MergePatchType, []byte(`{"spec":{"type":"ExternalName","externalName":"localhost"}}`))
	config, err := s.configuration(ctx, Webhook)
	if err != nil {
		return "", err
	}
	path := s.file("webhook.yaml")
	return path, errors.Join(s.Client.Patch(ctx, &service, patch, client.FieldOwner("helm")), os.WriteFile(path, []byte(config), 0o600))
}

var extenderURL = regexp.MustCompile(`http://127\.0\.0\.1:\d+`)

func (s *Sandbox) startKubeScheduler(ctx context.Context, r Replica, kubeconfig string) error {
	args, env, err := s.containerCommand(ctx, Scheduler, "kube-scheduler")
	if err != nil {
		return err
	}
	config, err := s.configuration(ctx, Scheduler)
	if err != nil {
		return err
	}
	chartConfig, err := yaml.YAMLToJSON([]byte(extenderURL.ReplaceAllString(config, r.ExtenderURL)))
	if err != nil {
		return err
	}
	patched, err := jsonpatch.MergePatch(chartConfig, fmt.Appendf(nil, `{"clientConnection":{"kubeconfig":%q}}`, kubeconfig))
	if err != nil {
		return err
	}
	path := s.file(r.KubeScheduler + ".json")
	if err := os.WriteFile(path, patched, 0o600); err != nil {
		return err
	}
	return s.replace(ctx, r.KubeScheduler, "kube-scheduler", append(args, "--config="+path, "--secure-port=0"), env)
}

func (s *Sandbox) configuration(ctx context.Context, c Component) (string, error) {
	var configMap corev1.ConfigMap
	err := s.Client.Get(ctx, c.Key(), &configMap)
	return configMap.Data["config.yaml"], err
}

func (s *Sandbox) processLogs(c Component, lines int) string {
	pids, _ := s.supervisor.PIDs()
	var logs strings.Builder
	for name := range pids {
		if strings.HasPrefix(name, string(c)+"-") || strings.HasPrefix("gpuslice-"+name, c.program()+"-") {
			fmt.Fprintf(&logs, "%s:\n%s\n", name, s.LogTail(name, lines))
		}
	}
	return logs.String()
}

func probe(ctx context.Context, url string) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return err
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("%s answers %s", url, response.Status)
	}
	return nil
}
