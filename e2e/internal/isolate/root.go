package isolate

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// The node's network. Pods hang from the bridge. The API server and DNS listen
// on their Service addresses themselves, so no kube-proxy is needed.
const (
	Hostname    = "sandbox"
	Bridge      = "sandbox0"
	NodeIP      = "10.244.0.1"
	PodCIDR     = "10.244.0.0/16"
	ServiceCIDR = "10.96.0.0/16"
	APIServerIP = "10.96.0.1"
	DNSIP       = "10.96.0.10"
)

// kubeletTunables are machine-wide settings that the kubelet would change if it
// didn't find these values.
var kubeletTunables = map[string]string{
	"vm/overcommit_memory":      "1",
	"vm/panic_on_oom":           "0",
	"kernel/panic":              "10",
	"kernel/panic_on_oops":      "1",
	"kernel/keys/root_maxkeys":  "1000000",
	"kernel/keys/root_maxbytes": "25000000",
}

// SetUpRoot is called by the process that Run started. It gives the namespaces
// what a node needs, keeping the node's files under dir.
func SetUpRoot(dir string) error {
	if os.Getpid() != 1 {
		return errors.New("refusing to change mounts outside a sandbox")
	}
	if err := mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return err
	}
	if err := mount("proc", "/proc", "proc", 0, ""); err != nil {
		return err
	}
	for _, step := range []func() error{
		mountCgroups,
		func() error { return mountState(dir) },
		func() error { return overlayEtc(dir) },
		maskTunables,
		func() error { return mount("", "/", "", unix.MS_REC|unix.MS_SHARED, "") },
		func() error { return unix.Sethostname([]byte(Hostname)) },
		wireNetwork,
	} {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

// mountCgroups mounts /sys and each hierarchy anew, so that they show this
// network and start at this cgroup.
func mountCgroups() error {
	trees, err := hierarchies()
	if err != nil {
		return err
	}
	if err := unix.Unmount("/sys", unix.MNT_DETACH); err != nil {
		return fmt.Errorf("unmounting /sys: %w", err)
	}
	if err := mount("sysfs", "/sys", "sysfs", 0, ""); err != nil {
		return err
	}
	if len(trees) == 1 && trees[0].unified() {
		leaf := filepath.Join(cgroupRoot, "init")
		return errors.Join(mount("cgroup2", cgroupRoot, "cgroup2", 0, ""), os.Mkdir(leaf, 0o755), join(leaf), delegate(cgroupRoot))
	}
	if err := mount("tmpfs", cgroupRoot, "tmpfs", 0, "mode=755"); err != nil {
		return err
	}
	for _, tree := range trees {
		kind := "cgroup"
		if len(tree.controllers) == 0 {
			kind = "cgroup2"
		}
		if err := os.MkdirAll(tree.mountPoint, 0o755); err != nil {
			return err
		}
		if err := mount(kind, tree.mountPoint, kind, 0, strings.Join(tree.controllers, ",")); err != nil {
			return err
		}
	}
	return nil
}

func mountState(dir string) error {
	for name, target := range map[string]string{"lib": "/var/lib", "log": "/var/log"} {
		source := filepath.Join(dir, name)
		if err := os.MkdirAll(source, 0o755); err != nil {
			return err
		}
		if err := mount(source, target, "", unix.MS_BIND, ""); err != nil {
			return err
		}
	}
	return mount("tmpfs", "/run", "tmpfs", 0, "mode=755")
}

// overlayEtc keeps what the node writes under /etc from the machine, and the
// machine's real GPUs and the settings of its container toolkit from the node.
func overlayEtc(dir string) error {
	upper, work := filepath.Join(dir, "etc"), filepath.Join(dir, "etc.work")
	if err := errors.Join(os.Mkdir(upper, 0o755), os.Mkdir(work, 0o755)); err != nil {
		return err
	}
	if err := mount("overlay", "/etc", "overlay", 0, "lowerdir=/etc,upperdir="+upper+",workdir="+work); err != nil {
		return err
	}
	return errors.Join(os.RemoveAll("/etc/cdi"), os.RemoveAll("/etc/nvidia-container-runtime"))
}

func maskTunables() error {
	for name, value := range kubeletTunables {
		mask := filepath.Join("/run", "tunable-"+filepath.Base(name))
		if err := os.WriteFile(mask, []byte(value+"\n"), 0o644); err != nil {
			return err
		}
		if err := mount(mask, filepath.Join("/proc/sys", name), "", unix.MS_BIND, ""); err != nil && !errors.Is(err, unix.ENOENT) {
			return err
		}
	}
	return nil
}

func wireNetwork() error {
	loopback, err := netlink.LinkByName("lo")
	if err != nil {
		return err
	}
	attrs := netlink.NewLinkAttrs()
	attrs.Name = Bridge
	// Without an address of its own a bridge takes that of a pod, and changes it as pods go.
	attrs.HardwareAddr = net.HardwareAddr{0x02, 0, 0, 0, 0, 1}
	bridge := &netlink.Bridge{LinkAttrs: attrs}
	if err := netlink.LinkAdd(bridge); err != nil {
		return fmt.Errorf("adding the bridge: %w", err)
	}
	for cidr, link := range map[string]netlink.Link{NodeIP + "/16": bridge, APIServerIP + "/32": loopback, DNSIP + "/32": loopback} {
		address, err := netlink.ParseAddr(cidr)
		if err != nil {
			return err
		}
		if err := errors.Join(netlink.AddrAdd(link, address), netlink.LinkSetUp(link)); err != nil {
			return fmt.Errorf("adding %s: %w", cidr, err)
		}
	}
	return nil
}

func mount(source, target, kind string, flags uintptr, data string) error {
	if err := unix.Mount(source, target, kind, flags, data); err != nil {
		return fmt.Errorf("mounting %s: %w", target, err)
	}
	return nil
}
