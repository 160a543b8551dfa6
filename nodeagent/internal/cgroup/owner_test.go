package cgroup

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

const podUID = "0b1c2d3e-4f50-6172-8394-a5b6c7d8e9f0"

var (
	containerID = strings.Repeat("c0", 32)
	fillIn      = strings.NewReplacer("U-I-D", podUID, "U_I_D", strings.ReplaceAll(podUID, "-", "_"), "CID", containerID, "OTHER", strings.Repeat("ab", 32)).Replace
)

func TestEveryLayoutGivesTheSameContainer(t *testing.T) {
	want := Owner{PodUID: podUID, ContainerID: containerID}
	for _, pod := range []string{
		"/kubepods/podU-I-D", "/kubepods/burstable/podU-I-D", "/kubepods/besteffort/podU-I-D",
		"/kubepods.slice/kubepods-podU_I_D.slice",
		"/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-podU_I_D.slice",
		"/kubepods.slice/kubepods-besteffort.slice/kubepods-besteffort-podU_I_D.slice",
		"/docker/OTHER/kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-podU_I_D.slice",
	} {
		for _, container := range []string{
			"/CID", "/cri-containerd-CID.scope", ":cri-containerd:CID", "/docker-CID.scope",
			"/crio-CID", "/crio-CID.scope", "/crio-CID.scope/container",
		} {
			for _, below := range []string{"", "/" + freezerName, "/kubepods/pod11111111-2222-3333-4444-555555555555/OTHER"} {
				own := fillIn(pod + container)
				path := own + fillIn(below)
				if got, dir := ownerOf(path); got != want || dir != own {
					t.Errorf("%s: got %v in %s", path, got, dir)
				}
				for text, tree := range map[string]*Tree{
					"0::" + path + "\n": {},
					"5:cpu,cpuacct:/\n4:freezer:" + path + "\n1:name=systemd:/\n0::/\n": {freezer: hierarchy{controller: "freezer"}},
				} {
					if got := tree.owner(parseMembership(text)); got != want {
						t.Errorf("%q: got %v", text, got)
					}
				}
			}
		}
	}
}

func TestOtherCgroupsHaveNoOwner(t *testing.T) {
	for _, path := range []string{
		"", "/", "/user.slice/user-1000.slice/session-3.scope", "/system.slice/docker-CID.scope", "/docker/CID",
		"/kubepods/podU-I-D", "/kubepods/podU-I-D/CID0", "/kubepods.slice/kubepods-podU_I_D.slice/crio-conmon-CID.scope",
	} {
		if got, _ := ownerOf(fillIn(path)); got != (Owner{}) {
			t.Errorf("%s: got %v", path, got)
		}
	}
}

func TestPathsAreResolvedWhereverTheMountAndTheNamespaceAreRooted(t *testing.T) {
	mount := t.TempDir()
	for dir, pids := range map[string]string{"kubepods/podU-I-D/CID": "7\n", "kubepods/podU-I-D/OTHER": "42\n", "system.slice/a/b": "420\n"} {
		dir = filepath.Join(mount, fillIn(dir))
		must(t, os.MkdirAll(dir, 0o755))
		must(t, os.WriteFile(filepath.Join(dir, procsFile), []byte(pids), 0o644))
	}
	for mountRoot, cgroup := range map[string]string{
		"/":          "/kubepods/podU-I-D/CID",
		"/docker/ab": "/docker/ab/kubepods/podU-I-D/CID",
		"/../../..":  "/../CID",
	} {
		var h hierarchy
		h.origin, h.base = findOrigin(mount, mountRoot, "/", 42)
		if got, want := h.folder(fillIn(cgroup)), filepath.Join(mount, fillIn("kubepods/podU-I-D/CID")); got != want {
			t.Errorf("mounted from %s: got %s, want %s", mountRoot, got, want)
		}
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
