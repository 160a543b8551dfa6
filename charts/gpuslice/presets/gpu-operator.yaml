# For nodes whose driver and toolkit NVIDIA's GPU Operator installs. In the operator's own values, set
#
#   devicePlugin: {enabled: false}       # or its validator never passes on a sharing node
#   driver:
#     upgradePolicy: {autoUpgrade: false}  # its upgrade controller does not see share pods
#     manager:
#       env: [{name: ENABLE_AUTO_DRAIN, value: "true"}]
#
# The operator's own CDI devices come from that device plugin, so the card is
# handed over through its nvidia RuntimeClass.
handOver:
  mode: Env
  runtimeClassName: nvidia
  deviceNames: Qualified
agent:
  driverRoot: /run/nvidia/driver
  # The operator stops the pods that select this label before it replaces the driver.
  nodeSelector:
    nvidia.com/gpu.deploy.client: "true"
