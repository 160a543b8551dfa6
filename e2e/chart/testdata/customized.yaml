# Values of the kind that every chart has, each different for each component.
commonLabels: {team: platform}
runAsUser: 1000730000
image:
  digests:
    webhook: sha256:1111111111111111111111111111111111111111111111111111111111111111
    extender: sha256:2222222222222222222222222222222222222222222222222222222222222222
    agent: sha256:3333333333333333333333333333333333333333333333333333333333333333
webhook:
  hostNetwork: true
  metricsPort: 9480
  healthPort: 9481
  podLabels: {part: webhook}
  podAnnotations: {note: "webhook: {{ text }}"}
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms: [{matchExpressions: [{key: webhook, operator: Exists}]}]
  topologySpreadConstraints: [{maxSkew: 2, topologyKey: webhook, whenUnsatisfiable: DoNotSchedule}]
scheduler:
  image:
    digest: sha256:4444444444444444444444444444444444444444444444444444444444444444
  podLabels: {part: scheduler}
  podAnnotations: {note: "scheduler: {{ text }}"}
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms: [{matchExpressions: [{key: scheduler, operator: Exists}]}]
  topologySpreadConstraints: [{maxSkew: 2, topologyKey: scheduler, whenUnsatisfiable: DoNotSchedule}]
agent:
  updateStrategy: {type: OnDelete}
  podLabels: {part: agent}
  podAnnotations: {note: "agent: {{ text }}"}
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms: [{matchExpressions: [{key: agent, operator: Exists}]}]
  topologySpreadConstraints: [{maxSkew: 2, topologyKey: agent, whenUnsatisfiable: DoNotSchedule}]
