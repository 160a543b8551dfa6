image:
  # Where `make push` sent gpuslice-webhook, gpuslice-extender and gpuslice-agent.
  registry: localhost
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# debug, info or error.
logLevel: info

# How a container gets its card.
handOver:
  # CDI: the agent's NRI plugin adds the card's CDI device.
  # Env: NVIDIA's container runtime reads NVIDIA_VISIBLE_DEVICES.
  mode: CDI
  # CDI: the kind under which NVIDIA's toolkit publishes the cards.
  cdiKind: nvidia.com/gpu
  # Env: the RuntimeClass of NVIDIA's container runtime.
  runtimeClassName: nvidia

webhook:
  replicas: 2
  port: 9443
  timeoutSeconds: 5
  # Pods in these namespaces, and in the release's own, are left alone.
  excludedNamespaces: [kube-system, gpu-operator, nvidia-gpu-operator]
  # The cluster's defaults, in the shape of a GPUPolicy's spec.
  defaults: {}
  certManager:
    # Have cert-manager issue the certificate, in place of the webhook itself.
    enabled: false
    # Empty makes a self-signed issuer.
    issuerRef: {}
  priorityClassName: system-cluster-critical
  resources:
    requests: {cpu: 50m, memory: 64Mi}
    limits: {memory: 512Mi}
  nodeSelector: {}
  tolerations: []
  extraArgs: []

spark:
  # API groups that serve kubeflow's SparkApplication. Add a vendor's copy here.
  groups: [sparkoperator.k8s.io]

scheduler:
  replicas: 2
  image:
    repository: registry.k8s.io/kube-scheduler
    # Empty follows the cluster's version.
    tag: ""
  # The rate of requests to the API server, of kube-scheduler and of the extender each.
  qps: 500
  burst: 1000
  # The part of the nodes that kube-scheduler looks at for a pod; 0 is its own default.
  # Less is faster and packs a little worse.
  percentageOfNodesToScore: 0
  priorityClassName: system-cluster-critical
  resources:
    requests: {cpu: 100m, memory: 128Mi}
  nodeSelector: {}
  tolerations: []
  extraArgs: []

extender:
  # How the gpuslice profile chooses: pack or best-fit.
  strategy: pack
  # The loopback port on which kube-scheduler reaches the extender.
  port: 8888
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 1Gi}
  extraArgs: []

agent:
  # The folder on the node under which the driver is installed.
  driverRoot: /
  # How often cards are sampled while shares run, and while none does.
  interval: 1s
  idleInterval: 10s
  # The size of cards that report none, such as those with unified memory. Empty leaves them out.
  unifiedMemory: ""
  nriSocket: /var/run/nri/nri.sock
  priorityClassName: system-node-critical
  resources:
    requests: {cpu: 20m, memory: 64Mi}
    limits: {memory: 256Mi}
  # Required beside gpuslice.dev/enabled=true.
  nodeSelector: {}
  tolerations: [{operator: Exists}]
  extraArgs: []

# For the Prometheus Operator and Grafana's dashboard sidecar.
monitoring:
  serviceMonitors: false
  # They rely on the job names that the ServiceMonitors give.
  alerts: false
  dashboard: false
  # Added to these objects, so that your Prometheus selects them.
  labels: {}
