# For GKE Standard, with Google's driver, the GPU Operator's toolkit and the CDI spec of config/gke/cdi-spec.yaml.
# Env cannot work there: NVIDIA's runtime looks for the devices under the driver's root, and GKE has them in /dev.
handOver:
  mode: CDI
  cdiKind: nvidia.com/gpu
webhook:
  # A private cluster's firewall lets the control plane reach only this port and 443.
  port: 10250
agent:
  driverRoot: /home/kubernetes/bin/nvidia
  cdiDirs: [/var/run/cdi]
