package sandbox

import (
	"context"
	"embed"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"text/template"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/e2e/internal/image"
	"github.com/gpuslice/gpuslice/e2e/internal/isolate"
	"github.com/gpuslice/gpuslice/e2e/internal/tools"
)

// The images that the node has from the start.
const (
	// PauseImage does nothing until it is terminated.
	PauseImage = "localhost/pause:latest"
	// WorkloadImage is gpuload, which uses the simulated cards.
	WorkloadImage = "localhost/gpuload:latest"
)

//go:embed node
var nodeFiles embed.FS

func (s *Sandbox) startContainerd(ctx context.Context) error {
	if err := errors.Join(s.writeNodeFiles(), s.setUpToolkit(ctx)); err != nil {
		return err
	}
	if err := s.StartProcess("containerd", "containerd", "--config", s.file("containerd.toml")); err != nil {
		return err
	}
	err := s.awaitProcess(ctx, "containerd", func(ctx context.Context) error {
		_, err := s.Exec(ctx, "ctr", "--connect-timeout=1s", "version")
		return err
	})
	if err != nil {
		return err
	}
	return s.LoadImages(ctx,
		image.Image{Name: PauseImage, Programs: []string{s.Program("pause")}, User: "65535"},
		image.Image{Name: WorkloadImage, Programs: []string{s.Program("gpuload")}})
}

func (s *Sandbox) startKubelet(args ...string) error {
	return s.StartProcess("kubelet", "kubelet", append(args, "--config="+s.file("kubelet.yaml"), "--node-ip="+isolate.NodeIP)...)
}

func (s *Sandbox) startNode(ctx context.Context) error {
	if err := s.startContainerd(ctx); err != nil {
		return err
	}
	err := errors.Join(
		s.StartProcess("dns", "dns"),
		s.startKubelet("--kubeconfig="+s.file("kubelet.kubeconfig"), "--node-labels="+share.EnabledLabel+"=true"),
		s.LoadImages(ctx, image.Image{Name: "registry.k8s.io/kube-scheduler:v" + tools.KubernetesVersion(), Programs: []string{s.Program("kube-scheduler")}}),
	)
	if err != nil {
		return err
	}
	return s.awaitProcess(ctx, "kubelet", s.nodeReady)
}

func (s *Sandbox) writeNodeFiles() error {
	templates, err := template.ParseFS(nodeFiles, "node/*")
	if err != nil {
		return err
	}
	values := map[string]string{
		"Dir": s.Dir, "PauseImage": PauseImage, "CNIPrograms": filepath.Dir(s.Program("host-local")),
		"Runc": s.runc(), "NVIDIARuntime": s.Program("nvidia-container-runtime"),
		"Bridge": isolate.Bridge, "NodeIP": isolate.NodeIP, "PodCIDR": isolate.PodCIDR, "DNSIP": isolate.DNSIP,
	}
	for _, t := range templates.Templates() {
		file, err := os.Create(s.file(t.Name()))
		if err != nil {
			return err
		}
		if err := errors.Join(t.Execute(file, values), file.Close()); err != nil {
			return err
		}
	}
	return nil
}

func (s *Sandbox) nodeReady(ctx context.Context) error {
	node, err := s.Clientset.CoreV1().Nodes().Get(ctx, NodeName, metav1.GetOptions{})
	if err != nil {
		return err
	}
	ready := slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool {
		return c.Type == corev1.NodeReady && c.Status == corev1.ConditionTrue
	})
	if !ready {
		return errors.New("the node is not ready")
	}
	return nil
}

// LoadImages builds images and gives them to the node's containerd.
func (s *Sandbox) LoadImages(ctx context.Context, images ...image.Image) error {
	for _, img := range images {
		tar := s.file(filepath.Base(img.Name) + ".tar")
		if err := img.Write(tar); err != nil {
			return err
		}
		if err := errors.Join(s.ImportImage(ctx, tar), os.Remove(tar)); err != nil {
			return err
		}
	}
	return nil
}

// ImportImage gives an image tar to the node's containerd.
func (s *Sandbox) ImportImage(ctx context.Context, tar string) error {
	_, err := s.Exec(ctx, "ctr", "images", "import", "--local", tar)
	return err
}
