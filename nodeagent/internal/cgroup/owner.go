// Package cgroup tells which container a process belongs to, and kills and
// pauses processes, on cgroup v1 and v2.
package cgroup

import (
	"regexp"
	"strings"
)

// Owner names a container. The zero value stands for a process outside Kubernetes.
type Owner struct {
	PodUID, ContainerID string
}

// containerPath matches a container's cgroup as the kubelet's two cgroup
// drivers, containerd, CRI-O and Docker name it. crun adds the child "container".
var containerPath = regexp.MustCompile(
	`[/-]pod([0-9a-f]{8}(?:[-_]?[0-9a-f]{4}){3}[-_]?[0-9a-f]{12})(?:\.slice)?[/:]` +
		`(?:(?:cri-containerd|crio|docker)[-:])?([0-9a-f]{64})(?:\.scope)?(?:/container)?(?:/|$)`)

// ownerOf returns the container that a cgroup lies in, and that container's own cgroup.
// The outermost match counts, so that a container cannot pose as another by naming its children.
func ownerOf(path string) (Owner, string) {
	m := containerPath.FindStringSubmatchIndex(path)
	if m == nil {
		return Owner{}, ""
	}
	owner := Owner{PodUID: strings.ReplaceAll(path[m[2]:m[3]], "_", "-"), ContainerID: path[m[4]:m[5]]}
	return owner, strings.TrimSuffix(path[:m[1]], "/")
}
