# For Bottlerocket's NVIDIA variants. Their toolkit ignores NVIDIA_VISIBLE_DEVICES, so only CDI can hand over a card.
handOver:
  mode: CDI
  cdiKind: nvidia.com/gpu
agent:
  driverRoot: /
