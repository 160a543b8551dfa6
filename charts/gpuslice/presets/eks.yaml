# For EKS nodes with Amazon Linux's NVIDIA image, whose default runtime is NVIDIA's. Bottlerocket has a preset of its own.
handOver:
  mode: Env
  runtimeClassName: ""
agent:
  driverRoot: /
