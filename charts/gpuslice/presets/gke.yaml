# For GKE Standard, with Google's driver and the GPU Operator's toolkit. GKE's nodes have no toolkit of their own.
handOver:
  mode: Env
  runtimeClassName: nvidia
webhook:
  # A private cluster's firewall lets the control plane reach only this port and 443.
  port: 10250
agent:
  driverRoot: /home/kubernetes/bin/nvidia
