# For AKS node pools with the driver that AKS installs, whose default runtime is NVIDIA's.
# CDI is no choice there: Ubuntu 22.04 has NRI off, and a node may lack its CDI spec.
handOver:
  mode: Env
  runtimeClassName: ""
webhook:
  defaults:
    placement:
      # The taint that AKS's guide gives GPU node pools.
      tolerations: [{key: sku, operator: Equal, value: gpu, effect: NoSchedule}]
agent:
  driverRoot: /
