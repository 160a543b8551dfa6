# Pods of this namespace that ask for nvidia.com/gpu get a quarter of a card,
# and sidecars named log-* get resources.
apiVersion: gpuslice.dev/v1alpha1
kind: GPUPolicy
metadata:
  name: defaults
spec:
  share:
    default: {gpu: "0.25"}
  sidecars:
  - name: log-*
    requests: {cpu: 10m, memory: 16Mi}
    limits: {cpu: 100m, memory: 64Mi}
