# For nodes whose driver and toolkit NVIDIA's GPU Operator installs.
#
# The operator's own CDI devices come from its device plugin, which must be off
# on these nodes, so the card is handed over through its nvidia RuntimeClass.
handOver:
  mode: Env
  runtimeClassName: nvidia
agent:
  driverRoot: /run/nvidia/driver
  # The operator stops the pods that select this label before it replaces the driver.
  nodeSelector:
    nvidia.com/gpu.deploy.client: "true"
