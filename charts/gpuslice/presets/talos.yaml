# For Talos 1.13 or later, with its NVIDIA extensions. On 1.13, turn NRI on in the machine configuration.
handOver:
  mode: CDI
  cdiKind: nvidia.com/gpu
agent:
  driverRoot: /
  # Talos has no /etc/cdi, and its /etc is read-only.
  cdiDirs: [/run/cdi]
