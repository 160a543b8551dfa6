# Writes the CDI spec that names a GKE node's cards, each time the node boots. It runs
# the nvidia-ctk that the GPU Operator installs, and tries again until that is there.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: nvidia-cdi-spec
  namespace: gpuslice-system
spec:
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: nvidia-cdi-spec
  template:
    metadata:
      labels: *labels
    spec:
      nodeSelector:
        gpuslice.dev/enabled: "true"
      tolerations: [{operator: Exists}]
      automountServiceAccountToken: false
      initContainers:
      - name: generate
        image: busybox:1.37
        command: [chroot, /host, /home/kubernetes/bin/nvidia/toolkit/nvidia-ctk, cdi, generate]
        args:
        - --driver-root=/home/kubernetes/bin/nvidia
        - --dev-root=/
        - --nvidia-cdi-hook-path=/home/kubernetes/bin/nvidia/toolkit/nvidia-cdi-hook
        - --output=/var/run/cdi/nvidia.yaml
        securityContext: {privileged: true}
        volumeMounts:
        - {name: host, mountPath: /host, mountPropagation: HostToContainer}
      containers:
      - name: done
        image: registry.k8s.io/pause:3.10
      volumes:
      - name: host
        hostPath: {path: /, type: Directory}
