# For OpenShift, with the GPU Operator set up as gpu-operator.yaml says.
openShift: true
handOver:
  mode: Env
  runtimeClassName: nvidia
  deviceNames: Qualified
agent:
  driverRoot: /run/nvidia/driver
  # The operator stops the pods that select this label before it replaces the driver.
  nodeSelector:
    nvidia.com/gpu.deploy.client: "true"
