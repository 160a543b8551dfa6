# For nodes with the driver and NVIDIA's container toolkit installed on the host,
# and a CDI spec from `nvidia-ctk cdi generate` that names the cards by UUID.
handOver:
  mode: CDI
  cdiKind: nvidia.com/gpu
agent:
  driverRoot: /
