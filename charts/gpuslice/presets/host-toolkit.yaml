# For nodes with the driver and NVIDIA's container toolkit installed on the host.
# From 1.18 the toolkit writes its own CDI spec. Before that, run `nvidia-ctk cdi generate`.
handOver:
  mode: CDI
  cdiKind: nvidia.com/gpu
agent:
  driverRoot: /
